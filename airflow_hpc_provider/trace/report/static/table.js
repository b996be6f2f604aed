// The table of jobs. Only one page of rows is in the document, however many there are.
"use strict";

(() => {
  const PAGE_SIZE = 25;
  const COLUMNS = [
    { key: "name", heading: "Job", className: "name" },
    { key: "state", heading: "State" },
    { key: "job_id", heading: "Id" },
    { key: "attempt", heading: "Try", className: "number" },
    { key: "exit_code", heading: "Exit", className: "number" },
    { key: "waited", heading: "Waited", className: "number" },
    { key: "ran", heading: "Ran", className: "number", request: "time_limit" },
    { key: "cores", heading: "CPU cores", className: "number", request: "cpus" },
    { key: "peak_memory", heading: "Peak memory", className: "number", request: "memory" },
    { key: "read", heading: "Read", className: "number" },
    { key: "written", heading: "Written", className: "number" },
    { key: "node", heading: "Node" },
    { key: "submit", heading: "Submitted" },
  ];
  const { element } = hpc;
  const byId = (id) => document.getElementById(id);
  const collator = new Intl.Collator(undefined, { numeric: true });
  const view = { key: "submit", direction: 1, page: 0, rows: [] };

  function cell(column, row) {
    const { jobs, states } = hpc.data();
    const value = jobs.values[column.key][row];
    let content = jobs.text[column.key]?.[row] ?? value ?? "-";
    if (column.key === "state") {
      content = element("span", { className: `badge ${states[value][1]}` }, states[value][0]);
    } else if (column.key === "name" && jobs.values.link[row]) {
      content = element("a", { href: jobs.values.link[row] }, value);
    } else if (column.key === "submit" && value) {
      content = hpc.formatTime(value);
    }
    const made = element("td", { className: column.className ?? "" }, content);
    if (jobs.values[column.request]?.[row]) made.append(element("small", {}, ` / ${jobs.text[column.request][row]}`));
    if (column.key === "state" && jobs.values.note[row]) made.append(element("small", { className: "note" }, jobs.values.note[row]));
    return made;
  }

  function heading(column) {
    const onclick = () => {
      view.direction = view.key === column.key ? -view.direction : 1;
      view.key = column.key;
      select(0);
      document.querySelector("#jobs th[aria-sort] button").focus();
    };
    const made = element("th", { className: column.className ?? "" }, element("button", { onclick }, column.heading));
    if (view.key === column.key) made.setAttribute("aria-sort", view.direction > 0 ? "ascending" : "descending");
    return made;
  }

  function show(page) {
    const { values } = hpc.data().jobs;
    const last = Math.max(Math.ceil(view.rows.length / PAGE_SIZE) - 1, 0);
    view.page = Math.min(page, last);
    const first = view.page * PAGE_SIZE;
    const rows = view.rows.slice(first, first + PAGE_SIZE);
    const columns = COLUMNS.filter(({ key }) => values[key].some((value) => value !== null));
    byId("jobs").tHead.replaceChildren(element("tr", {}, ...columns.map(heading)));
    byId("jobs").tBodies[0].replaceChildren(
      ...rows.map((row) => element("tr", {}, ...columns.map((column) => cell(column, row)))),
    );
    const [from, to, total] = [first + 1, first + rows.length, view.rows.length].map((n) => n.toLocaleString("en"));
    byId("page-label").textContent = rows.length ? `${from} to ${to} of ${total}` : "No job matches the filter.";
    byId("previous").disabled = view.page === 0;
    byId("next").disabled = view.page === last;
  }

  function select(page) {
    const { jobs: { values }, states } = hpc.data();
    const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
    const state = byId("state-filter").value;
    const matches = (word, row) =>
      [values.name[row], values.job_id[row], values.node[row], states[values.state[row]][0]]
        .some((text) => text?.toLowerCase().includes(word));
    const sorted = values[view.key];
    view.rows = [...values.name.keys()]
      .filter((row) => (!state || values.state[row] === state) && words.every((word) => matches(word, row)))
      .sort((one, other) => {
        const [a, b] = [sorted[one], sorted[other]];
        if (a === null || b === null) return (a === null) - (b === null); // Last in both directions.
        return view.direction * (typeof a === "string" ? collator.compare(a, b) : a - b);
      });
    show(page);
  }

  function load() {
    const { jobs, states } = hpc.data();
    byId("details").hidden = !jobs.values.name.length;
    byId("usage").hidden = Object.values(states).every(([, tone]) => tone === "waiting" || tone === "running");
    const chosen = byId("state-filter").value;
    byId("state-filter").replaceChildren(
      new Option("All states", ""),
      ...Object.keys(states).sort().map((state) => new Option(states[state][0], state, false, state === chosen)),
    );
    select(view.page);
  }

  byId("filter").oninput = byId("state-filter").onchange = () => select(0);
  byId("previous").onclick = () => show(view.page - 1);
  byId("next").onclick = () => show(view.page + 1);
  if (hpc.data().trace !== null) byId("download").href = URL.createObjectURL(new Blob([hpc.data().trace]));
  document.addEventListener("hpc:data", load);
  load();
})();
