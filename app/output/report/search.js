// Finds tensors by name, module, operator or role. Every word must match, and * stands for anything.

function holdsInOrder(text, pieces) {
  let at = 0;
  return pieces.every((piece) => (at = text.indexOf(piece, at)) >= 0 && (at += piece.length) >= 0);
}

// One match for each subject. An exact name comes first, and then the costliest.
function findMembers(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean).map((word) => word.split("*"));
  const found = new Map();
  const exact = memberNamed.get(query.trim());
  for (const [name, member] of words.length ? memberNamed : []) {
    const { subject } = member;
    if (found.has(subject) || subject === exact?.subject) continue;
    subject.searched ??= [subject.what, subject.phase, ...(subject.roles ?? []).map((role) => roleWords[role]),
      ...(subject.moves_after ?? []).flatMap(({ move }) => [move, dashed(move)])].join(" ");
    const text = `${name} ${member.module} ${subject.searched}`.toLowerCase();
    if (words.every((pieces) => holdsInOrder(text, pieces))) found.set(subject, member);
  }
  const others = [...found.values()].sort((a, b) => timeOf(b.subject) - timeOf(a.subject));
  return exact ? [exact, ...others] : others;
}

function showSearch() {
  const [input, list] = [byId("search"), byId("matches")];
  const mostShown = 50;
  let matches = [];
  let current = 0;

  function setOpen(isOpen) {
    list.hidden = !isOpen;
    input.setAttribute("aria-expanded", isOpen);
    if (!isOpen) input.removeAttribute("aria-activedescendant");
  }

  function point(place) {
    if (!matches[place]) return;
    list.children[current]?.setAttribute("aria-selected", false);
    const option = list.children[(current = place)];
    option.setAttribute("aria-selected", true);
    option.scrollIntoView({ block: "nearest" });
    input.setAttribute("aria-activedescendant", option.id);
  }

  function choose(place) {
    if (list.hidden || !matches[place]) return;
    setOpen(false);
    select(matches[place], "search");
  }

  function search() {
    const all = findMembers(input.value);
    matches = all.slice(0, mostShown);
    fill(list, matches.map(({ name, module, subject }, place) =>
      el("li", { id: `match-${place}`, role: "option", onclick: () => choose(place) },
        el("code", {}, name), subject.alike.length > 1 && el("span.soft", {}, ` \u00d7${subject.alike.length}`),
        el("div.note", {}, shortOperator(subject), subject.kind !== "input" && module && ` in ${module}`))),
      all.length === 0 && el("li.note", { role: "presentation" }, "Nothing matches."),
      all.length > mostShown && el("li.note", { role: "presentation" }, `And ${all.length - mostShown} cheaper ones.`));
    setOpen(input.value.trim() !== "");
    current = 0;
    point(0);
  }

  input.addEventListener("input", search);
  input.addEventListener("focus", search);
  input.addEventListener("blur", () => setOpen(false));
  list.addEventListener("mousedown", (event) => event.preventDefault()); // The input keeps the focus.
  onKeys(input, {
    ArrowDown: () => (list.hidden ? search() : point(current + 1)),
    ArrowUp: () => point(current - 1),
    Enter: () => choose(current),
    Escape: () => (list.hidden ? input.blur() : setOpen(false)),
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === input) return;
    event.preventDefault();
    input.focus();
    input.select();
  });
}
