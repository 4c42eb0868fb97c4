// A pipeline's schedule: a row for each rank, and a bar for each task. The gaps are the bubble.

function showSchedule() {
  if (!plan.schedule) return byId("schedule-card").remove();
  const { ranks, stages } = plan.schedule;
  const passes = ["forward", "backward", "weight gradient", "update"];
  const colours = ["forward", "backward", "recomputation", "update"];
  const [rowHeight, margin] = [22, 56];
  const canvas = byId("schedule");
  const rows = ranks.map((numbers) => {
    const tasks = [];
    for (let at = 0, end = 0; at < numbers.length; at += 5) {
      const [gap, length, stage, pass, microbatch] = numbers.slice(at, at + 5);
      tasks.push({ start: end + gap, length, stage, pass, microbatch });
      end += gap + length;
    }
    return tasks;
  });
  const perPixel = () => (1e3 * plan.summary.step_time_us) / Math.max(1, canvas.clientWidth - margin);

  function redraw() {
    const style = getComputedStyle(canvas);
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = rows.length * rowHeight * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `12px ${style.fontFamily}`;
    const fills = colours.map((name) => style.getPropertyValue(`--${name}`));
    const scale = perPixel();
    rows.forEach((tasks, rank) => {
      pen.fillStyle = style.color;
      pen.fillText(`rank ${rank}`, 0, (rank + 0.65) * rowHeight);
      for (const { start, length, pass } of tasks) {
        const width = length / scale;
        pen.fillStyle = fills[pass];
        pen.fillRect(margin + start / scale, rank * rowHeight + 1, width > 3 ? width - 1 : width, rowHeight - 2);
      }
    });
  }

  const overall = `${stages.length} stages. The least busy ranks wait ${formatTime(plan.summary.bubble_us)}.`;
  canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
    const time = (offsetX - margin) * perPixel();
    const task = rows[Math.floor(offsetY / rowHeight)]?.find(({ start, length }) => start <= time && time < start + length);
    fill(byId("schedule-note"), !task ? overall : [`Stage ${task.stage} (${stages[task.stage]})`, passes[task.pass],
      `micro-batch ${task.microbatch}`, formatTime(task.length / 1e3)].join(", "));
  });
  fill(byId("schedule-note"), overall);
  fill(byId("schedule-legend"), passes.map((name, pass) =>
    rows[0].some((task) => task.pass === pass) && el("li", {}, swatch(colours[pass]), name)));
  canvas.style.height = `${rows.length * rowHeight}px`;
  window.addEventListener("resize", redraw);
  document.addEventListener("themechange", redraw);
  redraw();
}
