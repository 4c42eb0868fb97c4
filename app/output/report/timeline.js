// The pointer and the keyboard on the chart of the step.

function showTimeline() {
  const canvas = byId("timeline");
  const tooltip = byId("tooltip");
  const cursor = { lane: 0, place: -1 };
  let isStale = false;
  chart.load();

  function redraw() {
    if (isStale) return;
    isStale = true;
    requestAnimationFrame(() => {
      isStale = false;
      chart.draw(canvas);
    });
  }

  function showFrom(from, length) {
    chart.from = Math.min(Math.max(from, 0), chart.duration - length);
    chart.to = chart.from + length;
    redraw();
  }

  function zoom(factor, centre) {
    const length = chart.to - chart.from;
    const span = chart.lanes[cursor.lane].spans[cursor.place];
    centre ??= span && span.start >= chart.from && span.start <= chart.to ? span.start : chart.from + length / 2;
    const next = Math.min(Math.max(length / factor, 1), chart.duration);
    showFrom(centre - ((centre - chart.from) * next) / length, next);
  }

  function bringIntoView(span) {
    const length = chart.to - chart.from;
    if (span.end <= chart.from || span.start >= chart.to) showFrom(span.start - length / 2, length);
  }

  // The span under the pointer, or within two pixels of it.
  function spanAt(event) {
    const lane = Math.floor(event.offsetY / chart.laneTop(1));
    const spans = chart.lanes[lane]?.spans;
    if (!spans?.length || event.offsetX < chart.left) return null;
    const near = chart.placeAt(spans, chart.timeAt(event.offsetX));
    const place = [near, near + 1].find((one) =>
      spans[one] && chart.x(spans[one].start) - 2 <= event.offsetX && event.offsetX <= chart.x(spans[one].end) + 2);
    return place === undefined ? null : { lane, place };
  }

  function spanWords(span) {
    const { name, subject } = span.member;
    const what = span.over.length ? `${dashed(span.kind)} over ${span.over.join(",")} of ${name}`
      : span.kind === "local" ? `local move of ${name}` : `${name} = ${shortOperator(subject)}, ${span.kind}`;
    return `${what}: ${formatTime(span.end - span.start)}`;
  }

  function tipFor(event) {
    const hit = spanAt(event);
    if (hit) {
      const span = chart.lanes[hit.lane].spans[hit.place];
      return [el("div", {}, swatch(span.kind), spanWords(span)), el("div.soft", {}, span.member.module)];
    }
    const moment = chart.moments[chart.placeAt(chart.moments, chart.timeAt(event.offsetX))];
    if (!moment || event.offsetY < chart.memoryTop() || event.offsetX < chart.left) return null;
    return [el("b", {}, `${formatBytes(moment.total)} at ${formatTime(moment.start)}`),
      plan.memory.kinds.map((kind, place) => moment.parts[place] > 0 &&
        el("div", {}, swatch(kind), `${spaced(kind)} ${formatBytes(moment.parts[place])}`)).reverse()];
  }

  function choose({ lane, place }) {
    const span = chart.lanes[lane].spans[place];
    if (!span) return;
    Object.assign(cursor, { lane, place });
    bringIntoView(span);
    select(span.member, "timeline");
    announce(spanWords(span));
  }

  let drag = null;
  canvas.addEventListener("pointerdown", (event) => {
    drag = { x: event.offsetX, from: chart.from, hasMoved: false };
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (drag && (drag.hasMoved ||= Math.abs(event.offsetX - drag.x) > 3))
      showFrom(drag.from + chart.timeAt(drag.x) - chart.timeAt(event.offsetX), chart.to - chart.from);
    const tip = drag ? null : tipFor(event);
    tooltip.hidden = !tip;
    if (!tip) return;
    fill(tooltip, tip);
    tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tooltip.offsetWidth - 20))}px`;
    tooltip.style.top = `${event.clientY + 16}px`;
  });
  canvas.addEventListener("pointerup", (event) => {
    const hit = drag && !drag.hasMoved && spanAt(event);
    drag = null;
    if (hit) choose(hit);
  });
  canvas.addEventListener("pointercancel", () => (drag = null));
  canvas.addEventListener("pointerleave", () => (tooltip.hidden = true));
  canvas.addEventListener("dblclick", (event) => zoom(4, chart.timeAt(event.offsetX)));
  // A bare wheel still scrolls the page. A pinch arrives as a wheel with Ctrl.
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(Math.exp(-Math.max(-60, Math.min(60, event.deltaY)) / 100), chart.timeAt(event.offsetX));
  }, { passive: false });

  function changeLane(step) {
    const lane = cursor.lane + step;
    const time = chart.lanes[cursor.lane].spans[cursor.place]?.start ?? chart.from;
    if (chart.lanes[lane]) choose({ lane, place: chart.placeAt(chart.lanes[lane].spans, time) });
  }
  const showAll = () => showFrom(0, chart.duration);
  const keys = {
    ArrowLeft: () => choose({ lane: cursor.lane, place: cursor.place - 1 }),
    ArrowRight: () => choose({ lane: cursor.lane, place: cursor.place + 1 }),
    ArrowUp: () => changeLane(-1),
    ArrowDown: () => changeLane(1),
    Home: () => choose({ lane: cursor.lane, place: 0 }),
    End: () => choose({ lane: cursor.lane, place: chart.lanes[cursor.lane].spans.length - 1 }),
    "+": () => zoom(2),
    "=": () => zoom(2),
    "-": () => zoom(0.5),
    0: showAll,
  };
  onKeys(canvas, keys);
  byId("zoom-in").addEventListener("click", keys["+"]);
  byId("zoom-out").addEventListener("click", keys["-"]);
  byId("zoom-all").addEventListener("click", showAll);

  selectionListeners.push((member, origin) => {
    redraw();
    if (origin === "timeline") return;
    const places = chart.lanes.map((lane) => lane.spans.findIndex((span) => span.member === member));
    const lane = places.findIndex((place) => place >= 0);
    if (lane < 0) return;
    Object.assign(cursor, { lane, place: places[lane] });
    bringIntoView(chart.lanes[lane].spans[cursor.place]);
  });
  window.addEventListener("resize", redraw);
  document.addEventListener("themechange", redraw);

  const { microbatches, earlier_microbatch_us: earlier, kinds } = plan.timeline;
  fill(byId("step-note"), plan.schedule ? "The last micro-batch's way through the stages, without its waits." : microbatches > 1
    ? `The last of ${microbatches} micro-batches. Each one before it takes ${formatTime(earlier)}.`
    : "Click a span to explain it. Double-click or Ctrl-scroll zooms, and a drag pans.");
  fill(byId("span-legend"), el("li", {}, "Lanes:"), legendItems([...new Set(kinds.map(([kind]) => kind))].sort((a, b) =>
    a.includes("_") - b.includes("_")), dashed));
  fill(byId("memory-legend"), el("li", {}, "Memory:"), legendItems(plan.memory.kinds.filter((kind, place) =>
    chart.moments.some((moment) => moment.parts[place] > 0)), spaced));
  canvas.style.height = `${chart.height()}px`;
  redraw();
}
