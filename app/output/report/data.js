// The plan's data, and which tensor is selected.
// A subject is one explanation, which holds for all its members: the same tensor in each of some layers.

// The data escapes control and direction characters, and the page shows those escapes as they are written.
// "<" and the line separators are escaped too, but do no harm in a text node.
const showEscapes = (json) =>
  json.replace(/\\(u[0-9a-f]{4}|.)/g, (escape, code) => (/^(["\\/]|u003c|u202[89])$/.test(code) ? escape : `\\${escape}`));

const plan = JSON.parse(showEscapes(byId("data").textContent));
const axes = plan.setting.axes;

const members = [];
for (const subject of plan.subjects) {
  subject.members = subject.alike.map((name, place) => ({ name, subject, module: plan.pool[subject.modules[place]] }));
  for (const member of subject.members) members.push(member);
}
const memberNamed = new Map(members.map((member) => [member.name, member]));
for (const [name, number] of plan.aliases) if (!memberNamed.has(name)) memberNamed.set(name, members[number]);

const roleWords = {
  replicated: "replicated",
  batch: "batch",
  sequence: "sequence",
  features: "features",
  partial: "partial",
  submesh: "submesh",
  gathered: "FSDP",
  column: "column",
  row: "row",
  vocabulary: "vocabulary",
  expert: "expert",
};

const shortOperator = (subject) => (subject.kind === "input" ? subject.what : subject.what.split(".")[1] ?? subject.what);
const timeOf = (subject) => subject.totals_us[0] + subject.totals_us[1];

const selectionListeners = [];
let selected = null;

// `origin` is the section that asked, which need not move to show what it shows already.
function select(member, origin) {
  selected = member;
  for (const listener of selectionListeners) listener(member, origin);
}

function linkTo(name, text = name) {
  const member = memberNamed.get(name);
  return member ? el("button.link", { type: "button", onclick: () => select(member, "link") }, text) : text;
}
