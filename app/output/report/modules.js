// The model as a tree of modules, with repeated layers folded into one. Its leaves are subjects.

const newModule = (name, parent) => ({ name, parent, children: [], named: new Map(), isOpen: false });

// Adds up what is under a node. `weights` and `work` are by axis, and map roles to bytes and to time.
function addUp(node) {
  const subjects = (node.subjects = node.subject ? [node.subject] : node.children.flatMap(addUp));
  const tally = (amount) => axes.map((axis, place) => {
    const amounts = new Map();
    for (const subject of subjects.filter(amount))
      amounts.set(subject.roles[place], (amounts.get(subject.roles[place]) ?? 0) + amount(subject));
    return [...amounts].sort((a, b) => b[1] - a[1]);
  });
  const storedBytes = (subject) => (subject.kind === "input" ? subject.bytes * subject.alike.length : 0);
  const weightBytes = (subject) => (subject.what === "parameter" ? storedBytes(subject) : 0);
  node.weights = tally(weightBytes);
  node.work = tally((subject) => (subject.kind === "op" ? subject.totals_us[0] : 0));
  node.bytes = sumOf(subjects, storedBytes);
  node.times = [0, 1, 2].map((part) => sumOf(subjects, (subject) => subject.totals_us[part]));
  node.order = subjects.reduce((first, subject) => Math.min(first, subject.order), Infinity);
  // Submodules, then weights, then ops; each as the step first meets them.
  const rank = (child) => (child.isBundle ? 2 : !child.subject ? 0 : child.subject.kind === "input" ? 1 : 2);
  node.children?.sort((a, b) => rank(a) - rank(b) || a.order - b.order);
  return subjects;
}

// A module that only holds one other is one row with it: "model.layers.*".
function joinChains(node) {
  while (node.parent && node.children.length === 1 && node.children[0].children) {
    const [only] = node.children;
    Object.assign(node, { name: `${node.name}.${only.name}`, children: only.children, copies: only.copies });
  }
  for (const child of node.children) {
    child.parent = node;
    if (child.children) joinChains(child);
  }
}

// Beside submodules, a long list of ops would hide the model's shape, so it goes under one row.
function bundleOps(node) {
  const modules = node.children.filter((child) => child.children);
  modules.forEach(bundleOps);
  const ops = node.children.filter((child) => child.subject?.kind === "op");
  if (modules.length === 0 || ops.length < 3) return;
  const bundle = { ...newModule("other ops", node), children: ops, isBundle: true };
  for (const op of ops) op.parent = bundle;
  node.children = [...node.children.filter((child) => child.parent === node), bundle];
}

function moduleTree() {
  const root = newModule("", null);
  for (const subject of plan.subjects.filter(({ kind }) => kind === "input" || kind === "op")) {
    let node = root;
    const parts = subject.folded_module === "" ? [] : subject.folded_module.split(".");
    parts.forEach((part, depth) => {
      if (!node.named.has(part)) node.children.push(node.named.set(part, newModule(part, node)).get(part));
      node = node.named.get(part);
      if (!part.includes("*")) return;
      node.copies ??= new Set();
      for (const member of subject.members) node.copies.add(member.module.split(".", depth + 1).join("."));
    });
    node.children.push((subject.leaf = { subject, parent: node }));
  }
  joinChains(root);
  bundleOps(root);
  addUp(root);
  return root;
}

// Opens the costliest modules that have submodules, while the tree stays short.
function openDearest(root) {
  let room = 28 - root.children.length;
  for (let closed = [...root.children]; closed.length > 0;) {
    const node = closed.sort((a, b) => a.times[0] - b.times[0]).pop();
    if (!node.children?.some((child) => child.children) || node.children.length > room) continue;
    node.isOpen = true;
    room -= node.children.length;
    closed = closed.concat(node.children);
  }
}

function roleCell(node, axis) {
  const { subject } = node;
  if (subject) {
    const role = subject.roles[axis];
    const entry = subject.placement[axis];
    return chip(role, `${roleWords[role]} ${entry === "R" ? "" : entry.replace(/,.*/, "\u2026)")}`, entry);
  }
  // Where all the weights are whole, what the axis does to the work says more.
  const isByWeights = node.weights[axis].some(([role]) => role !== "replicated") || node.work[axis].length === 0;
  const shares = isByWeights ? node.weights[axis] : node.work[axis];
  const whole = sumOf(shares, ([, amount]) => amount);
  if (whole === 0) return el("span");
  const title = `${isByWeights ? "Weights" : "Compute"}: ` +
    shares.map(([role, amount]) => `${roleWords[role]} ${formatShare(amount, whole, 0)}`).join(", ");
  return shares[0][1] >= 0.95 * whole ? chip(shares[0][0], roleWords[shares[0][0]], title) : bar(shares, whole, title);
}

function nameCell(node, depth) {
  const { subject } = node;
  const copies = subject ? subject.alike.length : node.copies?.size;
  const parts = !subject ? [el(node.isBundle ? "i.soft" : "span", {}, node.name)]
    : subject.kind === "input" ? [el("span", {}, subject.name.slice(subject.module ? subject.module.length + 1 : 0))]
    : [el("span", {}, shortOperator(subject)), subject.name !== shortOperator(subject) && el("code.soft", {}, subject.name)];
  return el("span.tree-name.clipped", { "--depth": depth, title: subject?.name ?? node.name }, parts,
    copies > 1 && el("span.soft", {}, `\u00d7${copies}`),
    subject?.phase && subject.phase !== "forward" && el("span.note", {}, subject.phase));
}

function showModules() {
  const tree = byId("tree");
  const root = moduleTree();
  const longest = mostOf(root.children, ({ times }) => times[0] + times[1]);
  let rows = [];
  let current = root.children[0];
  openDearest(root);

  function rowOf(node, depth) {
    const [compute, comm, exposed] = node.times;
    return el("div.tree-row", { role: "treeitem", "aria-level": depth + 1, onclick: () => activate(node) },
      nameCell(node, depth), axes.map((axis, place) => roleCell(node, place)),
      el("span.number.soft", {}, node.bytes > 0 && formatBytes(node.bytes)),
      el("span.number", {}, compute + comm > 0 && formatTime(compute + comm)),
      bar([["compute", compute], ["exposed", exposed], ["hidden", comm - exposed]], longest,
        `Compute ${formatTime(compute)}, communication ${formatTime(comm)}, of which ${formatTime(exposed)} exposed`));
  }

  function redraw() {
    const hadFocus = tree.contains(document.activeElement);
    const shown = (node, depth) => {
      node.row ??= rowOf(node, depth);
      node.row.tabIndex = node === current ? 0 : -1;
      node.row.setAttribute("aria-selected", Boolean(node.subject) && node.subject === selected?.subject);
      if (node.children) node.row.setAttribute("aria-expanded", node.isOpen);
      return [node, ...(node.isOpen ? node.children.flatMap((child) => shown(child, depth + 1)) : [])];
    };
    const next = root.children.flatMap((child) => shown(child, 0));
    if (next.length !== rows.length || next.some((node, place) => node !== rows[place])) {
      const { scrollTop } = tree;
      fill(tree, next.map((node) => node.row)).scrollTop = scrollTop;
    }
    rows = next;
    if (hadFocus) current.row.focus();
  }

  function moveTo(node) {
    if (node && node !== root) current = node;
    redraw();
  }

  function activate(node) {
    current = node;
    if (node.subject) return select(node.subject.members[0], "tree");
    node.isOpen = !node.isOpen;
    redraw();
  }

  onKeys(tree, {
    ArrowDown: () => moveTo(rows[rows.indexOf(current) + 1]),
    ArrowUp: () => moveTo(rows[rows.indexOf(current) - 1]),
    ArrowRight: () => current.children && (current.isOpen ? moveTo(current.children[0]) : activate(current)),
    ArrowLeft: () => (current.isOpen ? activate(current) : moveTo(current.parent)),
    Home: () => moveTo(rows[0]),
    End: () => moveTo(rows.at(-1)),
    Enter: () => activate(current),
    " ": () => activate(current),
  });

  selectionListeners.push(({ subject: { leaf } }, origin) => {
    const reveals = leaf && (origin === "search" || origin === "link");
    for (let node = reveals ? leaf.parent : null; node; node = node.parent) node.isOpen = true;
    moveTo(reveals ? leaf : current);
    // Only the tree scrolls, so that the page stays where the reader has it.
    if (reveals) tree.scrollTop = leaf.row.offsetTop - tree.offsetTop - tree.clientHeight / 2;
  });

  tree.parentElement.style.setProperty("--axes", axes.length);
  fill(byId("tree-head"), el("span", {}, "Module"), axes.map((axis) => el("span.clipped", {}, `${axis.name} (${axis.size})`)),
    el("span.number", {}, "Stored"), el("span.number", {}, "Time"), el("span"));
  fill(byId("time-legend"), el("li", {}, "Time:"), legendItems(["compute", "exposed", "hidden"],
    (kind) => (kind === "compute" ? kind : `${kind} communication`)));
  const used = new Set(root.subjects.flatMap((subject) => subject.roles));
  fill(byId("role-legend"), legendItems(Object.keys(roleWords).filter((role) => used.has(role)), (role) => roleWords[role]));
  redraw();
}
