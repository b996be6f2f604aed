// The timeline, and each task's use of CPU, memory, time and I/O.
"use strict";

(() => {
  const LABELLED_ROWS = 40;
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
  // The end of a name is what tells it from its neighbours.
  const label = (text, most) => plain(text.length > most ? `…${text.slice(1 - most)}` : text);

  function draw(id, traces, { xaxis, yaxis, ...layout }) {
    byId(id).querySelector(":scope > p")?.remove();
    const font = { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("muted") };
    return Plotly.react(id, traces, {
      font,
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: false,
      hovermode: "y",
      hoverlabel: { bgcolor: colour("page"), bordercolor: colour("line"), align: "left", font: { ...font, color: colour("text") } },
      xaxis: { gridcolor: colour("line"), griddash: "dot", zeroline: false, nticks: 6, tickangle: 0, ...xaxis },
      yaxis: { showgrid: false, zeroline: false, automargin: "left", ticklabelstandoff: 8, tickfont: { color: colour("text") }, ...yaxis },
      ...layout,
    }, { responsive: true, displayModeBar: false, showTips: false });
  }

  function explain(id, text) {
    Plotly.purge(id);
    byId(id).replaceChildren(element("p", {}, text));
  }

  function timelineTicks(rows, names, taskOf) {
    if (rows.length <= LABELLED_ROWS) return rows.map((row, y) => [y, names[row]]);
    const spans = new Map();
    rows.forEach((row, y) => spans.set(taskOf[row], [spans.get(taskOf[row])?.[0] ?? y, y]));
    const ticks = [];
    for (const [task, [top, bottom]] of spans) {
      const middle = (top + bottom) / 2;
      if (!ticks.length || middle - ticks.at(-1)[0] > rows.length / 25) ticks.push([middle, task]);
    }
    return ticks;
  }

  function timeline() {
    const { jobs: { values, text }, states, tasks } = hpc.data();
    const toneOf = (row) => states[values.state[row]][1];
    const begin = (row) => values.submit[row] ?? values.start[row];
    const rows = [...values.name.keys()].filter((row) => begin(row) && toneOf(row) !== "cached");
    if (!rows.length) return explain("timeline", "No job ran, or the records hold no times.");

    // Plotly has no time zones, so shift everything by the offset at the first job.
    const origin = begin(rows[0]) - (begin(rows[0]) % 1000);
    const offset = Date.parse(`${hpc.formatTime(origin).replace(" ", "T")}Z`) - origin;
    // One broken line for each colour stays quick where thousands of bars would not.
    const lines = Object.fromEntries(TONES.map((tone) => [tone, { x: [], y: [] }]));
    const hover = { x: [], y: [], hovertext: [] };
    const end = (row) => begin(row) + (values.waited[row] ?? 0) + (values.ran[row] ?? 0);
    const [first, last] = rows.reduce(([a, b], row) => [Math.min(a, begin(row)), Math.max(b, end(row))], [Infinity, 0]);
    const span = Math.max(last - first, 1000);
    rows.forEach((row, y) => {
      const from = begin(row) + offset;
      const start = from + (values.waited[row] ?? 0);
      // However short a job was, it leaves a mark.
      const until = start + Math.max(values.ran[row] ?? 0, span / 400);
      for (const [tone, a, b] of [["waiting", from, start], [toneOf(row), start, until]]) {
        lines[tone].x.push(a, b, null);
        lines[tone].y.push(y, y, null);
      }
      hover.x.push((start + until) / 2);
      hover.y.push(y);
      hover.hovertext.push(
        `<b>${plain(values.name[row])}</b><br>${plain(states[values.state[row]][0])}<br>` +
        `Waited ${text.waited[row]}, ran ${text.ran[row]}<br>Peak memory ${text.peak_memory[row]}`,
      );
    });

    const shown = TONES.filter((tone) => lines[tone].x.length);
    byId("timeline-key").replaceChildren(
      ...shown.map((tone) => element("span", { className: `key ${tone}` }, tone === "waiting" ? "queued" : tone)),
    );
    const height = rows.length <= LABELLED_ROWS ? Math.max(rows.length * 17, 40) : 360;
    const width = Math.min(Math.max((0.65 * height) / rows.length, 1), 12);
    const ticks = timelineTicks(rows, values.name, tasks.flatMap(([name, count]) => Array(count).fill(name)));
    return draw("timeline", [
      ...shown.map((tone) => ({ ...lines[tone], mode: "lines", hoverinfo: "skip", line: { color: colour(tone), width } })),
      { ...hover, mode: "none", hoverinfo: "text" },
    ], {
      height: height + 44,
      margin: { l: 40, r: 24, t: 2, b: 42 },
      uirevision: "kept",
      xaxis: { type: "date", range: [first + offset - span / 200, last + offset + span / 100], nticks: 8 },
      yaxis: {
        range: [rows.length - 0.5, -0.5],
        fixedrange: rows.length <= LABELLED_ROWS,
        tickvals: ticks.map(([y]) => y),
        ticktext: ticks.map(([, name]) => `    ${label(name, 32)}`),
        hoverformat: "d",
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
      margin: { l: 40, r: 128, t: 6, b: 28 },
      barmode: "overlay",
      hovermode: "closest",
      xaxis: { range: [0, (1.02 * most) / unit], ticksuffix, fixedrange: true, nticks: 4 },
      yaxis: {
        range: [tasks.length - 0.5, -0.5],
        fixedrange: true,
        tickvals: bars.y,
        ticktext: tasks.map((task) => `    ${label(task.name, 18)}`),
      },
      annotations: tasks.map((task, y) => ({ text: figure(task), y, x: 1, xref: "paper", xanchor: "left", xshift: 4, showarrow: false })),
    });
  }

  const resources = () => Promise.all(Object.keys(UNITS).map(resource));

  async function drawAll() {
    if (byId("details").hidden) return;
    await Promise.all([timeline(), resources()]);
    document.body.dataset.plotted = "true";
  }

  for (const input of document.getElementsByName("scale")) input.onchange = resources;
  document.addEventListener("hpc:data", drawAll);
  document.addEventListener("hpc:theme", drawAll);
  drawAll();
})();
