// The title, the layout's words and the main figures.

function comparisonFigure() {
  const [own, ...others] = plan.rivals;
  if (!own) return null;
  const isAuto = own.strategies[0] === "auto";
  const best = others.filter((rival) => rival.summary).sort((a, b) => a.summary.step_time_us - b.summary.step_time_us)[0];
  const name = isAuto ? "Best by hand" : "Best other strategy";
  if (!best) return [name, "none fits", "under this limit"];
  const extra = best.summary.step_time_us - own.summary.step_time_us;
  return [name, formatChange(extra, (us) => formatShare(us, own.summary.step_time_us)),
    `${best.strategies[0]} takes ${formatTime(best.summary.step_time_us)}`];
}

function boundFigure() {
  if (plan.schedule) return ["Bubble", formatTime(plan.summary.bubble_us), "on the least busy ranks"];
  const { objective_us: objective, lower_bound_us: bound } = plan.summary;
  const strategy = plan.setting.strategy;
  if (strategy === "eager" || strategy === "random") return null;
  return ["Gap to bound", formatShare(objective - bound, objective, 2),
    strategy === "auto" ? "of the objective" : `among ${strategy} plans`];
}

function showHeadline() {
  const { summary, setting } = plan;
  document.title = `${plan.title} \u00b7 dtplan`;
  fill(byId("title"), plan.title);
  fill(byId("setting"), [setting.mesh.map((axis) => `${axis.name}=${axis.size}`).join(", "),
    `${formatCount(setting.ranks)} \u00d7 ${setting.gpu}`, `${formatCount(setting.ops)} ops`,
    `strategy ${setting.strategy}`, setting.recipe].filter(Boolean).join("\u2002\u00b7\u2002"));
  fill(byId("layout"), plan.layout.map((phrase) => el("li", {}, chip(phrase.role ?? "grey", phrase.text))));

  const limit = setting.memory_limit_bytes;
  const figures = [
    ["Step time", formatTime(summary.step_time_us), summary.step_floor_us > 0 ? `no plan takes under ${formatTime(summary.step_floor_us)}` : `${formatTime(summary.compute_us)} of compute`],
    ["Model FLOPs used", formatShare(setting.mfu, 1),
      `${formatCount(Math.round(setting.per_second_per_gpu))} ${setting.counts}/s a GPU`],
    ["Exposed comms", formatTime(summary.exposed_comm_us),
      `of ${formatTime(summary.comm_us)} in all`],
    ["Peak memory", formatBytes(summary.peak_memory_bytes),
      limit === null ? "a rank, with no limit" : `a rank, of ${formatBytes(limit)}`],
    ["Device memory", formatBytes(summary.device_memory_bytes), "with the optimizer, NCCL and CUDA"],
    comparisonFigure(),
    boundFigure(),
    summary.fallback_ops > 0 && ["Fallback ops", el("span.bad", {}, summary.fallback_ops), "replicated for want of a rule"],
  ];
  fill(byId("figures"), figures.filter(Boolean).map(([name, value, note]) =>
    el("div", {}, el("dt", {}, name), el("dd", {}, value), el("dd", {}, note))));
}
