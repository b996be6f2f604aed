// The timeline, and each task's use of CPU, memory, time and I/O.
"use strict";

(() => {
  const LABELLED_ROWS = 40;
  const MOST_BARS = 120;
  const BINS = 240;
  const STACKED = ["failed", "stopped", "completed", "running", "waiting"];
  const TONES = ["waiting", "running", "completed", "stopped", "failed"];
  const BYTES = ["B", "KB", "MB", "GB", "TB", "PB"].map((name, power) => [1024 ** power, ` ${name}`]);
  const UNITS = {
    cpu: [[1, ""]],
    memory: BYTES,
    time: [[1, "ms"], [1e3, "s"], [6e4, "m"], [36e5, "h"], [864e5, "d"]],
    io: BYTES,
  };
  const { element } = hpc;
  const byId = (id) => document.getElementById(id);
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  // Plotly reads some HTML in any text that it is given.
  const plain = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);
  // The end of a name is what tells it from its neighbours, so its groups go first.
  const shorten = (text, most) => (text.length > most ? `…${text.slice(1 - most).replace(/^[\w-]*[.:]/, "")}` : text);
  const ruler = document.createElement("canvas").getContext("2d");

  function draw(id, traces, { xaxis, yaxis, margin, ...layout }) {
    byId(id).querySelector(":scope > p")?.remove();
    const font = { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("muted") };
    // Plotly's automatic margin draws each plot twice.
    ruler.font = `${font.size}px ${font.family}`;
    const labelWidth = Math.max(...yaxis.ticktext.map((text) => ruler.measureText(text).width));
    return Plotly.react(id, traces, {
      font,
      margin: { ...margin, l: labelWidth + 24 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: false,
      hoverlabel: { bgcolor: colour("page"), bordercolor: colour("line"), align: "left", font: { ...font, color: colour("text") } },
      xaxis: { gridcolor: colour("line"), griddash: "dot", zeroline: false, nticks: 6, tickangle: 0, ...xaxis },
      yaxis: {
        ...yaxis,
        ticktext: yaxis.ticktext.map(plain),
        tickfont: { color: colour("text") },
        ticklabelstandoff: 8,
        showgrid: false,
        zeroline: false,
        fixedrange: true,
      },
      ...layout,
    }, { responsive: true, displayModeBar: false, showTips: false });
  }

  function explain(id, text) {
    Plotly.purge(id);
    byId(id).replaceChildren(element("p", {}, text));
  }

  // A bar for each job: queued, then running in the colour of its outcome.
  function jobBars(jobs, { span }) {
    const { jobs: { values, text }, states } = hpc.data();
    const height = jobs.length <= LABELLED_ROWS ? Math.max(jobs.length * 17, 40) : 360;
    const width = Math.min((0.65 * height) / jobs.length, 12);
    const name = ({ row }) => values.name[row] + (values.attempt[row] > 1 ? `, try ${values.attempt[row]}` : "");
    const lines = Object.fromEntries(TONES.map((tone) => [tone, { x: [], y: [] }]));
    jobs.forEach((job, y) => {
      // However short a job was, it leaves a mark.
      const end = Math.max(job.end, job.start + span / 400);
      for (const [tone, from, to] of [["waiting", job.submit, job.start], [job.tone, job.start, end]]) {
        lines[tone].x.push(from, to, null);
        lines[tone].y.push(y, y, null);
      }
    });
    const hover = {
      x: jobs.map((job) => (job.start + job.end) / 2),
      y: [...jobs.keys()],
      hovertext: jobs.map((job) =>
        `<b>${plain(name(job))}</b><br>${plain(states[values.state[job.row]][0])}<br>` +
        `Waited ${text.waited[job.row]}, ran ${text.ran[job.row]}<br>Peak memory ${text.peak_memory[job.row]}`),
    };
    let ticks = jobs.map((job, y) => [y, name(job)]);
    if (jobs.length > LABELLED_ROWS) {
      ticks = [];
      for (const [task, own] of Map.groupBy(jobs, (job) => job.task)) {
        const middle = jobs.indexOf(own[0]) + (own.length - 1) / 2;
        if (!ticks.length || middle - ticks.at(-1)[0] > jobs.length / 25) ticks.push([middle, task]);
      }
    }
    const traces = TONES.map((tone) => ({ ...lines[tone], line: { color: colour(tone), width } }));
    return { traces, hover, ticks, height, rows: jobs.length, hovermode: "y", note: "" };
  }

  // Thousands of bars would be thinner than a pixel, so each task gets a lane that shows how many at a time.
  function taskLanes(jobs, { first, span }) {
    let lanes = [...Map.groupBy(jobs, (job) => job.task)];
    if (lanes.length > LABELLED_ROWS) lanes = [["All tasks", jobs]];
    const step = span / BINS;
    const times = Array.from({ length: BINS }, (_, bin) => first + (bin + 0.5) * step);
    const traces = [];
    let most = 0;
    const hover = { x: [], y: [], hovertext: [] };
    lanes.forEach(([task, own], lane) => {
      const counts = Object.fromEntries(STACKED.map((tone) => [tone, new Float64Array(BINS)]));
      for (const job of own) {
        for (const [tone, from, to] of [["waiting", job.submit, job.start], [job.tone, job.start, job.end]]) {
          const [a, b] = [(from - first) / step, (to - first) / step];
          for (let bin = Math.floor(a); bin < Math.min(b, BINS); bin++) {
            counts[tone][bin] += Math.min(b, bin + 1) - Math.max(a, bin);
          }
        }
      }
      const totals = times.map((_, bin) => STACKED.reduce((sum, tone) => sum + counts[tone][bin], 0));
      const busy = [...times.keys()].filter((bin) => totals[bin - 1] || totals[bin] || totals[bin + 1]);
      const scale = 0.85 / Math.max(...totals);
      most = Math.max(most, ...totals);
      const x = busy.map((bin) => times[bin]);
      let floor = busy.map(() => lane + 0.45);
      for (const tone of STACKED.filter((one) => counts[one].some(Boolean))) {
        const top = busy.map((bin, position) => floor[position] - counts[tone][bin] * scale);
        const outline = { x: [...x, ...x.toReversed()], y: [...top, ...floor.toReversed()] };
        traces.push({ ...outline, fill: "toself", fillcolor: colour(tone), line: { width: 0 } });
        floor = top;
      }
      for (const bin of busy) {
        const [queued, running] = [counts.waiting[bin], totals[bin] - counts.waiting[bin]].map(Math.round);
        hover.x.push(times[bin]);
        hover.y.push(lane);
        hover.hovertext.push(`<b>${plain(task)}</b><br>${running} running, ${queued} queued`);
      }
    });
    const height = Math.max(lanes.length * 24, Math.min(lanes.length * 56, 280), 120);
    const note = `Up to ${Math.ceil(most - 0.01).toLocaleString("en")} jobs at a time` +
      (lanes.length > 1 ? "; each lane has its own scale" : "");
    return { traces, hover, ticks: lanes.map(([task], y) => [y, task]), height, rows: lanes.length, hovermode: "closest", note };
  }

  function timeline() {
    const { jobs: { values }, states, tasks } = hpc.data();
    const begins = values.submit.map((submit, row) => submit ?? values.start[row]);
    // Plotly shows the browser's time zone. Airflow's may differ, so shift by their distance at the first job.
    const origin = 1000 * Math.floor((begins.find(Boolean) ?? 0) / 1000);
    const offset = Date.parse(hpc.formatTime(origin).replace(" ", "T")) - origin;
    const jobs = tasks
      .flatMap(([name, count]) => Array(count).fill(name))
      .map((task, row) => {
        const submit = begins[row] + offset;
        const start = submit + (values.waited[row] ?? 0);
        return { row, task, submit, start, end: start + (values.ran[row] ?? 0), tone: states[values.state[row]][1] };
      })
      .filter((job) => begins[job.row] && job.tone !== "cached");
    if (!jobs.length) return explain("timeline", "No job ran, or the records hold no times.");

    const first = jobs.reduce((earliest, job) => Math.min(earliest, job.submit), Infinity);
    const span = jobs.reduce((longest, job) => Math.max(longest, job.end - first), 1000);
    const { traces, hover, ticks, height, rows, hovermode, note } =
      (jobs.length <= MOST_BARS ? jobBars : taskLanes)(jobs, { first, span });
    const shown = TONES.filter((tone) => tone === "waiting" || jobs.some((job) => job.tone === tone));
    byId("timeline-note").textContent = note;
    byId("timeline-key").replaceChildren(
      ...shown.map((tone) => element("span", { className: `key ${tone}` }, tone === "waiting" ? "queued" : tone)),
    );
    return draw("timeline", [
      ...traces.map((trace) => ({ ...trace, mode: "lines", hoverinfo: "skip" })),
      { ...hover, mode: "none", hoverinfo: "text" },
    ], {
      height: height + 44,
      margin: { r: 24, t: 2, b: 42 },
      hovermode,
      uirevision: "kept",
      xaxis: { type: "date", range: [first - span / 200, first + span * 1.01], nticks: 8 },
      yaxis: {
        range: [rows - 0.5, -0.5],
        tickvals: ticks.map(([y]) => y),
        ticktext: ticks.map(([, name]) => shorten(name, 32)),
      },
    });
  }

  function resource(name) {
    const id = `plot-${name}`;
    const series = name === "io" ? [["read", "used"], ["written", "written"]] : [[name, "used"]];
    const tasks = hpc.data().plots;
    const cells = tasks.flatMap((task) => series.map(([key]) => task[key])).filter(Boolean);
    if (!cells.length) return explain(id, "Not measured.");

    const asShare = document.querySelector("[name=scale]:checked").value === "share" && cells.some((cell) => cell.share);
    const range = (cell) => (asShare ? cell?.share : cell?.used) ?? [0, 0, 0];
    const request = (cell) => (asShare ? cell?.share && 100 : cell?.requested) ?? 0;
    const most = Math.max(...cells.flatMap((cell) => [range(cell)[2], request(cell)])) || 1;
    const [unit, ticksuffix] = asShare ? [1, "%"] : UNITS[name].findLast(([size]) => size * 2 <= most) ?? UNITS[name][0];
    const bars = { type: "bar", orientation: "h", y: [...tasks.keys()] };

    const requested = {
      ...bars,
      x: tasks.map((task) => request(task[name]) / unit),
      width: 0.62,
      marker: { color: colour("track"), cornerradius: 2 },
      hoverinfo: "skip",
    };
    const used = series.map(([key, tone], position) => {
      const ranges = tasks.map((task) => range(task[key]).map((value) => value / unit));
      const whisker = (length) => ranges.map((three) => (three[0] < three[2] ? length(three) : NaN));
      return {
        ...bars,
        y: bars.y.map((y) => y + (position - (series.length - 1) / 2) * 0.33),
        x: ranges.map(([, median]) => median),
        width: 0.62 / series.length,
        marker: { color: colour(tone), cornerradius: 2 },
        error_x: {
          array: whisker(([, median, highest]) => highest - median),
          arrayminus: whisker(([lowest, median]) => median - lowest),
          color: colour("text"),
          thickness: 1,
          width: 3 / series.length,
        },
        hoverinfo: "text",
        hovertext: tasks.map((task) => [`<b>${plain(task.name)}</b> ${key}`, ...(task[key]?.hover ?? ["Not measured"])].join("<br>")),
      };
    });
    const figure = (task) =>
      series.map(([key, tone]) => {
        const text = task[key]?.label ?? "-";
        return series.length > 1 ? `<span style="color:${colour(tone)}">${text}</span>` : text;
      }).join(" / ");
    return draw(id, [requested, ...used], {
      height: tasks.length * 24 + 34,
      margin: { r: 138, t: 6, b: 28 },
      barmode: "overlay",
      hovermode: "closest",
      xaxis: { range: [0, (1.02 * most) / unit], ticksuffix, fixedrange: true, nticks: 4 },
      yaxis: {
        range: [tasks.length - 0.5, -0.5],
        tickvals: bars.y,
        ticktext: tasks.map((task) => shorten(task.name, 18)),
      },
      annotations: tasks.map((task, y) => ({ text: figure(task), y, x: 1, xref: "paper", xanchor: "left", xshift: 4, showarrow: false })),
    });
  }

  const resources = () => Promise.all(Object.keys(UNITS).map(resource));

  async function drawAll() {
    if (byId("details").hidden) return;
    await Promise.all([timeline(), byId("usage").hidden || resources()]);
    document.body.dataset.plotted = "true";
  }

  for (const input of document.getElementsByName("scale")) input.onchange = resources;
  document.addEventListener("hpc:data", drawAll);
  document.addEventListener("hpc:theme", drawAll);
  drawAll();
})();
