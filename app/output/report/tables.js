// The other strategies, the memory at the peak, and the collectives.

function groupsOf(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return [...groups];
}

function showRivals() {
  const [own] = plan.rivals;
  if (!own) return fill(byId("rivals"), el("p.note", {}, "This report was made with --no-compare."));
  const stepOf = (rival) => rival.summary.step_time_us;
  const fitting = plan.rivals.filter((rival) => rival.summary);
  const refused = plan.rivals.filter((rival) => !rival.summary);
  const slowest = mostOf(fitting, stepOf);
  // How a rival's recipe differs from the plan's.
  const partsOf = (rival) => rival.recipe.split(", ").filter(Boolean);
  const onlyIn = (a, b) => partsOf(a).filter((part) => !partsOf(b).includes(part)).join(", ");
  const otherwise = (rival) => onlyIn(rival, own) || (onlyIn(own, rival) && `without ${onlyIn(own, rival)}`);
  const rows = fitting.sort((a, b) => stepOf(a) - stepOf(b)).map((rival) => {
    const { summary } = rival;
    const extra = stepOf(rival) - stepOf(own);
    return {
      kind: rival === own ? "chosen" : "",
      cells: [rival.strategies.join(" = "), el("span.note", {}, otherwise(rival)), formatTime(summary.step_time_us),
        rival === own ? "this plan"
          : el(extra < 0 ? "span.good" : "span", {}, formatChange(extra, (us) => formatShare(us, stepOf(own)))),
        bar([["compute", summary.compute_us], ["exposed", summary.exposed_comm_us]], slowest,
          `Compute ${formatTime(summary.compute_us)}, exposed communication ${formatTime(summary.exposed_comm_us)}`),
        formatBytes(summary.peak_memory_bytes)],
    };
  });
  fill(byId("rivals"), table(["Strategy", "", ">Step", ">", "", ">Peak"], rows),
    refused.length > 0 && el("p.note", {}, "No plan fits under ", refused.map((rival, place) =>
      [place > 0 && ", ", el("span", { title: rival.refusal }, rival.strategies.join(" = "))]), "."),
    el("p.note", {}, swatch("compute"), "compute\u2003", swatch("exposed"), "exposed communication"),
    el("p.note", {}, "Each is planned for the same graph, mesh, cluster, pins and memory limit."));
}

function showPeak() {
  const shown = plan.memory_at_peak.slice(0, 7);
  const rest = plan.memory_at_peak.slice(shown.length);
  const rows = shown.map((holder) => [
    linkTo(holder.example, holder.of), [swatch(holder.kind), spaced(holder.kind)], formatCount(holder.tensors),
    formatBytes(holder.bytes), bar([[holder.kind, holder.bytes]], shown[0].bytes, spaced(holder.kind))]);
  if (rest.length) {
    rows.push([el("span.soft", {}, "all others"), "", formatCount(sumOf(rest, (holder) => holder.tensors)),
      formatBytes(sumOf(rest, (holder) => holder.bytes)), ""]);
  }
  fill(byId("peak"), table(["Of", "Kind", ">Tensors", ">A rank", ""], rows),
    plan.peak_at !== null && el("p.note", {}, "The peak comes at ", linkTo(plan.peak_at), "."));
}

function showCollectives() {
  if (plan.collectives.length === 0) return fill(byId("collectives"), el("p.note", {}, "The plan has none."));
  const timeOfAll = (totals) => sumOf(totals, (total) => total.time_us);
  const byAxes = groupsOf(plan.collectives, (total) => total.axes.join(", "))
    .sort((a, b) => timeOfAll(b[1]) - timeOfAll(a[1]));
  const figures = (totals) => [
    formatCount(sumOf(totals, (total) => total.calls)), formatBytes(sumOf(totals, (total) => total.comm_bytes)),
    formatTime(timeOfAll(totals)), formatTime(sumOf(totals, (total) => total.exposed_us)),
    bar(groupsOf(totals, (total) => total.collective).map(([kind, some]) => [kind, timeOfAll(some)]), timeOfAll(byAxes[0][1]))];
  const opened = new Set();
  const draw = () => fill(byId("collectives"), table(
    ["Collective", "Of", ">Calls", ">Bytes a rank", ">Time", ">Exposed", ""],
    byAxes.flatMap(([over, totals], group) => {
      const shown = opened.has(over) || totals.length <= 6 ? totals : totals.slice(0, 5);
      const rest = totals.slice(shown.length);
      const showRest = () => {
        opened.add(over);
        draw().querySelector(`[data-place="${group}.${shown.length}"] button`)?.focus();
      };
      return [{ kind: "heading", cells: [`over ${over}`, "", ...figures(totals)] },
        ...shown.map((total, place) => [el("span.nowrap", {}, swatch(total.collective), dashed(total.collective)),
          el("span", { "data-place": `${group}.${place}` }, linkTo(total.example, total.of)), ...figures([total])]),
        ...(rest.length ? [["", el("button.link", { type: "button", onclick: showRest }, `${rest.length} cheaper kinds\u2026`),
          ...figures(rest)]] : [])];
    })));
  draw();
}
