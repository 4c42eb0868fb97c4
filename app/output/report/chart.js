// Draws the step: a lane for compute and one for each kind of link, and under them memory on the same clock.

const chart = {
  left: 74,
  laneHeight: 20,
  laneGap: 4,
  memoryHeight: 124,
  axisHeight: 20,
  lanes: [],
  moments: [], // Of memory: {start, parts, total}.
  duration: 1,
  from: 0,
  to: 1,
  width: 0,

  // Times are in microseconds.
  load() {
    const names = ["compute", "in node", "network"];
    const all = plan.timeline.lanes.map((rows, lane) => {
      const spans = [];
      for (let at = 0, end = 0; at < rows.length; at += 4) {
        const start = end + rows[at];
        end = start + rows[at + 1];
        const [kind, over] = plan.timeline.kinds[rows[at + 3]];
        spans.push({ start: start / 1e3, end: end / 1e3, member: members[rows[at + 2]], kind, over });
      }
      return { name: names[lane], spans };
    });
    this.lanes = all.filter((lane, place) => place === 0 || lane.spans.length > 0);
    this.to = this.duration = mostOf(all, (lane) => lane.spans.at(-1)?.end ?? 0) || 1;

    const { kinds, changes } = plan.memory;
    let parts = kinds.map(() => 0);
    for (let at = 0; at < changes.length; at += kinds.length) {
      parts = parts.map((bytes, kind) => bytes + changes[at + kind]);
      const start = at === 0 ? 0 : all[0].spans[at / kinds.length].start;
      this.moments.push({ start, parts, total: sumOf(parts, (bytes) => bytes) });
    }
  },

  x(time) { return this.left + ((time - this.from) / (this.to - this.from)) * (this.width - this.left); },
  timeAt(x) { return this.from + ((x - this.left) / (this.width - this.left)) * (this.to - this.from); },
  laneTop(lane) { return lane * (this.laneHeight + this.laneGap); },
  memoryTop() { return this.laneTop(this.lanes.length) + 18; },
  height() { return this.memoryTop() + this.memoryHeight + this.axisHeight; },

  // The place of the last item that starts at or before `time`, or 0.
  placeAt(items, time) {
    let [low, high] = [0, items.length];
    while (high - low > 1) {
      const middle = (low + high) >> 1;
      if (items[middle].start <= time) low = middle;
      else high = middle;
    }
    return low;
  },

  draw(canvas) {
    const scale = window.devicePixelRatio;
    this.width = canvas.clientWidth;
    canvas.width = this.width * scale;
    canvas.height = this.height() * scale;
    const pen = canvas.getContext("2d");
    pen.scale(scale, scale);
    const style = getComputedStyle(canvas);
    const known = new Map();
    const colour = (name) => known.get(name) ?? known.set(name, style.getPropertyValue(`--${name}`)).get(name);
    pen.font = `11px ${colour("sans")}`;
    pen.textBaseline = "middle";
    this.drawClock(pen, colour);
    this.lanes.forEach((lane, place) => this.drawLane(pen, colour, lane, this.laneTop(place)));
    this.drawMemory(pen, colour, scale);
  },

  drawClock(pen, colour) {
    const rough = ((this.to - this.from) * 90) / Math.max(90, this.width - this.left);
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
    const [unit, name] = this.to >= 2e6 ? [1e6, "s"] : this.to >= 2e3 ? [1e3, "ms"] : [1, "\u00b5s"];
    const bottom = this.memoryTop() + this.memoryHeight;
    pen.textAlign = "center";
    for (let tick = Math.ceil(this.from / step); tick * step <= this.to; ++tick) {
      const x = Math.round(this.x(tick * step));
      pen.fillStyle = colour("line");
      pen.fillRect(x, this.memoryTop(), 1, this.memoryHeight + 4);
      pen.fillStyle = colour("soft");
      const label = `${Number(((tick * step) / unit).toPrecision(10))} ${name}`;
      if (x + pen.measureText(label).width / 2 < this.width) pen.fillText(label, x, bottom + 13);
    }
  },

  drawLane(pen, colour, lane, top) {
    pen.textAlign = "left";
    pen.fillStyle = colour("soft");
    pen.fillText(lane.name, 0, top + this.laneHeight / 2);
    pen.fillStyle = colour("sunken");
    pen.fillRect(this.left, top, this.width - this.left, this.laneHeight);
    const marked = [];
    // Narrow spans that touch are drawn as one, or their soft edges would add up to stripes.
    let run = null;
    const flush = () => {
      if (!run) return;
      pen.fillStyle = colour(run.kind);
      pen.fillRect(run.left, top, Math.max(run.right - run.left, 0.25), this.laneHeight);
      run = null;
    };
    for (let place = this.placeAt(lane.spans, this.from); lane.spans[place]?.start < this.to; ++place) {
      const span = lane.spans[place];
      if (span.end <= this.from) continue;
      const [left, right] = [Math.max(this.left, this.x(span.start)), Math.min(this.width, this.x(span.end))];
      if (span.member.subject === selected?.subject) marked.push([left, right, span.member === selected]);
      if (run?.kind === span.kind && left - run.right < 0.02) run.right = right;
      else flush();
      run ??= { kind: span.kind, left, right };
      if (right - left < 14) continue;
      run.right -= 1;
      flush();
      const label = span.over.length ? dashed(span.kind) : shortOperator(span.member.subject);
      pen.fillStyle = "#10131a";
      if (pen.measureText(label).width < right - left - 9) pen.fillText(label, left + 4, top + this.laneHeight / 2);
    }
    flush();
    pen.fillStyle = colour("text");
    for (const [left, right, isSelected] of marked) {
      const width = Math.max(right - left, 1.5);
      pen.fillRect(left, top + this.laneHeight, width, 2);
      if (!isSelected) continue;
      pen.strokeStyle = colour("text");
      pen.lineWidth = 1.5;
      pen.strokeRect(left, top + 0.75, width, this.laneHeight);
    }
  },

  drawMemory(pen, colour, scale) {
    const peak = plan.summary.peak_memory_bytes;
    const limit = plan.setting.memory_limit_bytes;
    // A limit that is far off would flatten the chart.
    const showsLimit = limit !== null && limit <= 3 * peak;
    const ceiling = Math.max(peak, showsLimit ? limit : 0, 1);
    const bottom = this.memoryTop() + this.memoryHeight;
    const y = (bytes) => bottom - (bytes / ceiling) * this.memoryHeight;

    // Each column of pixels shows its fullest moment, so no peak is lost.
    for (let x = this.left; x < this.width && this.moments.length; x += 1 / scale) {
      let place = this.placeAt(this.moments, this.timeAt(x));
      let fullest = this.moments[place];
      for (const end = this.timeAt(x + 1 / scale); this.moments[place]?.start < end; ++place)
        if (this.moments[place].total > fullest.total) fullest = this.moments[place];
      let under = 0;
      fullest.parts.forEach((bytes, kind) => {
        pen.fillStyle = colour(plan.memory.kinds[kind]);
        pen.fillRect(x, y(under + bytes), 1 / scale, y(under) - y(under + bytes));
        under += bytes;
      });
    }

    pen.textAlign = "left";
    pen.fillStyle = colour("soft");
    pen.fillText("memory", 0, bottom - this.memoryHeight / 2);
    pen.fillText(formatBytes(ceiling), 0, y(ceiling));
    pen.fillText("0", 0, bottom - 5);
    if (limit !== null) {
      pen.textAlign = "right";
      pen.fillStyle = colour(showsLimit ? "bad" : "soft");
      pen.fillText(showsLimit ? "limit" : `the limit is ${formatBytes(limit)}`, this.width, y(showsLimit ? limit : ceiling) - 8);
      for (let x = this.left; showsLimit && x < this.width; x += 8) pen.fillRect(x, Math.round(y(limit)) - 1, 5, 1);
    }
    const top = this.moments.find((moment) => moment.total === peak);
    if (!top || top.start < this.from || top.start > this.to) return;
    const x = this.x(top.start);
    pen.fillStyle = colour("text");
    pen.beginPath();
    pen.arc(x, y(peak), 2.5, 0, 2 * Math.PI);
    pen.fill();
    pen.textAlign = "center";
    pen.fillText(`peak ${formatBytes(peak)}`, Math.min(Math.max(x, this.left + 45), this.width - 170), y(peak) - 10);
  },
};
