// The explanation of the selected tensor: what `dtplan explain PLAN NAME` prints.

function placementChips(placement) {
  const colour = (entry) => ({ R: "replicated", P: "partial", A: "submesh" })[entry[0]] ??
    ["blue", "orange", "teal", "violet"][parseInt(entry.slice(2)) % 4];
  // "S(0,period=8,unit=2)", a part of dim 0, may be pinned as "S(0,8,2)" too.
  const short = (entry) => entry.replace(/,period=(\d+),unit=(\d+)/, ",$1,$2");
  return el("span.placement", {}, placement.map((entry, axis) => chip(colour(entry), short(entry), `${axes[axis].name}: ${entry}`)));
}

const heading = (text, note) => el("h3", {}, text, note && el("span.soft", {}, note));
const entries = (rows) => el("ul.entries", {}, rows.map((cells) => el("li", {}, cells.map((cell) => el("div", {}, cell)))));
const arrow = () => el("span.soft", {}, "\u2192");

function identitySection(member) {
  const { subject } = member;
  const picker = el("select", { "aria-label": "Layer", onchange: () => select(subject.members[picker.selectedIndex], "picker") },
    subject.members.map((one) => el("option", {}, one.name)));
  picker.selectedIndex = subject.members.indexOf(member);
  return [
    el("h2", {}, member.name),
    el("p.soft", {}, subject.what, subject.kind !== "input" && member.module && ` in ${member.module}`),
    el("div.tags", {}, subject.roles?.map((role, axis) => chip(role, `${axes[axis].name}: ${roleWords[role]}`)),
      subject.phase && chip("grey", subject.phase)),
    subject.members.length > 1 && el("p.note", {}, `One of ${subject.members.length} that are planned alike: `, picker),
    member !== subject.members[0] && el("p.note", {}, `The names and the overlap below are those of the first, ${subject.name}.`),
  ];
}

function choiceSection(subject) {
  return [
    heading("Choice", subject.kind === "op" && `compute ${formatTime(subject.compute_us)}`),
    entries(subject.operands.map((operand) => [
      [el("span.soft", {}, `${operand.argument} `), !operand.is_result && el("code", {}, linkTo(operand.tensor))],
      placementChips(operand.placement),
      el("span.note", {}, `${formatShape(operand.shape)} ${operand.dtype}`),
      el("span.note", {}, `${formatShape(operand.local_shape)} a rank`)])),
  ];
}

function movesSection(subject) {
  const what = (move) => [swatch(move.move), `${dashed(move.move)} over ${move.axes.join(",")}`];
  const row = (move, when) => [
    [what(move), el("span.soft", {}, ` ${when}`)], formatTime(move.time_us),
    el("div.strategy", {}, el("code", {}, linkTo(move.tensor)), placementChips(move.from), arrow(), placementChips(move.to)),
    el("span.note", {}, move.move !== "local" && `${formatShare(move.exposed_us, move.time_us, 0)} exposed`)];
  const rows = [
    ...subject.moves_before.map((move) => row(move, "before")),
    ...(subject.collectives_inside ?? []).map((move) => [[what(move), el("span.soft", {}, " inside")], formatTime(move.time_us)]),
    ...subject.moves_after.map((move) => row(move, subject.kind === "input" ? "" : "after")),
  ];
  return rows.length > 0 && [heading("Moves", rows.length > 8 && `8 of ${rows.length}`), entries(rows.slice(0, 8))];
}

function runnersUpSection(subject) {
  if (subject.kind === "view") {
    return [heading("No choice of its own"),
      el("p", {}, "A view shows ", el("code", {}, linkTo(subject.view_of)), " as its readers need it.")];
  }
  if (!subject.runners_up)
    return [heading("Runners-up"), el("p.note", {}, "They were not priced for this page; dtplan explain prices them for one name.")];
  if (subject.runners_up.length === 0) return [heading("Runners-up"), el("p.note", {}, "There is no other choice.")];
  return [
    heading("Runners-up", `of ${formatCount(subject.alternatives)}`),
    entries(subject.runners_up.map((other) => [
      el("div.strategy", {}, other.inputs.map(placementChips), other.inputs.length > 0 && arrow(), other.outputs.map(placementChips)),
      el("b", { title: `The objective would be ${formatTime(other.objective_us)}` },
        other.extra_us === 0 ? "a tie" : formatChange(other.extra_us, formatTime)),
      el("span.note", {}, !other.fits && el("span.bad", {}, "Over the memory limit. "),
        other.leaves_strategy && `Not ${plan.setting.strategy}. `,
        other.others_changed > 0 && `${other.others_changed} other${other.others_changed > 1 ? "s change" : " changes"} with it.`),
      el("span.note", {}, other.extra_peak_bytes !== 0 && `peak ${formatChange(other.extra_peak_bytes, formatBytes)}`)])),
    el("p.note", {}, `Each is the change in ${subject.runners_up_basis}.`),
  ];
}

function legalitySection(subject) {
  const [legal, illegal] = [plan.pool[subject.legal], plan.pool[subject.illegal]];
  return [
    legal.length > 0 && [heading("Legal along each axis"),
      el("ul.mono", {}, legal.map((line) => el("li", {}, line.replace("->", "\u2192"))))],
    illegal.length > 0 && [heading("Illegal"),
      el("ul.reasons", {}, illegal.map(({ what, why }) => el("li", {}, what, el("span.soft", {}, `: ${why}`))))],
  ];
}

// Ranks that hold the same slice have the same colour.
function gridSection(subject) {
  const { rows, columns, slices, cells } = plan.pool[subject.grid];
  const caption = el("p.note", { "aria-live": "polite" });
  const buttons = [];
  const label = (line, kind) => el(`span.${kind}`, {}, (line.follows_gap ? "\u2026" : "") + line.label);
  function point(place) {
    const { rank, slice } = buttons[place];
    for (const button of buttons) {
      button.classList.toggle("same", slices.length > 1 && button.slice === slice);
      button.tabIndex = button === buttons[place] ? 0 : -1;
    }
    fill(caption, `Rank ${rank} holds `, el("code", {}, slices[slice]));
  }
  function cell(row, column) {
    const [rank, slice, place] = [rows[row].rank + columns[column].rank, cells[row][column], buttons.length];
    const hue = slices.length === 1 ? "var(--grey)" : `oklch(66% 0.16 ${(258 + (slice * 300) / slices.length) % 360})`;
    const button = el("button", { type: "button", "--tint": hue, onfocus: () => point(place), onpointerenter: () => point(place) }, rank);
    onKeys(button, Object.fromEntries([["Left", -1], ["Right", 1], ["Up", -columns.length], ["Down", columns.length]]
      .map(([way, step]) => [`Arrow${way}`, () => buttons[place + step]?.focus()])));
    buttons.push(Object.assign(button, { rank, slice }));
    return button;
  }
  const grid = el("div.ranks", { "--columns": columns.length }, el("span"), columns.map((column) => label(column, "across.clipped")),
    rows.map((line, row) => [label(line, "label"), columns.map((_, column) => cell(row, column))]));
  point(0);
  return [heading("Which rank holds which slice"), grid, caption];
}

function readersSection({ readers }) {
  return readers.length > 0 && [heading("Read by", readers.length > 12 && `12 of ${readers.length}`),
    el("div.strategy.mono", {}, readers.slice(0, 12).map((name) => linkTo(name)))];
}

function showInspector() {
  const inspector = byId("inspector");
  selectionListeners.push((member, origin) => {
    const { subject } = member;
    const hadFocus = inspector.contains(document.activeElement);
    fill(inspector, identitySection(member), subject.kind === "unused"
      ? el("p", {}, "No output needs it, so it is never made.")
      : [choiceSection, movesSection, runnersUpSection, gridSection, legalitySection, readersSection].map((section) => section(subject)));
    inspector.scrollTop = 0;
    if (origin === "picker") inspector.querySelector("select").focus();
    else if (hadFocus || origin === "search") inspector.focus({ preventScroll: true });
    // On a narrow screen the explanation is under the rest.
    if (origin !== "start" && origin !== "timeline" && getComputedStyle(inspector).position === "static") inspector.scrollIntoView();
    if (origin !== "start") announce(`Explaining ${member.name}`);
  });
}
