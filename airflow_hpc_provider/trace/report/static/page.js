// What every page does: follow Airflow's theme and time zone, copy text, and keep itself current.
"use strict";

const hpc = (() => {
  const root = document.documentElement;
  // Null unless the page is framed by one of the same origin, which is Airflow.
  const airflow = window.frameElement?.ownerDocument;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");

  function followTheme() {
    const dark = airflow ? airflow.documentElement.classList.contains("dark") : prefersDark.matches;
    if (dark === root.classList.contains("dark")) return;
    root.classList.toggle("dark", dark);
    document.dispatchEvent(new Event("hpc:theme"));
  }
  root.classList.toggle("framed", Boolean(airflow));
  followTheme();
  prefersDark.addEventListener("change", followTheme);
  if (airflow) new MutationObserver(followTheme).observe(airflow.documentElement, { attributeFilter: ["class"] });

  // Airflow does not pass on which iteration of a loop is open, but its own address says.
  const here = new URL(location.href);
  const outer = new URLSearchParams(airflow?.location.search);
  if (here.searchParams.has("task_id") && !here.searchParams.has("region_id") && outer.has("region_id")) {
    for (const name of ["region_id", "region_index"]) here.searchParams.set(name, outer.get(name) ?? "");
    location.replace(here);
  }

  const timeZone = (airflow && JSON.parse(localStorage.getItem("timezone"))) || undefined;
  // Swedish dates are year first, like Airflow's.
  const clock = new Intl.DateTimeFormat("sv-SE", { timeZone, dateStyle: "short", timeStyle: "medium" });
  const formatTime = (epochMs) => clock.format(epochMs);

  function element(tag, properties = {}, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }

  function showTimes() {
    for (const time of document.querySelectorAll("time[data-ms]")) {
      time.textContent = formatTime(Number(time.dataset.ms));
      time.title = clock.resolvedOptions().timeZone;
    }
  }

  document.addEventListener("click", (event) => {
    const button = event.target.closest("[data-copy]");
    if (!button) return;
    // The Clipboard API is missing over plain HTTP, where many Airflow servers run.
    getSelection().selectAllChildren(button.previousElementSibling);
    if (!document.execCommand("copy")) return;
    getSelection().removeAllRanges();
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });

  async function refresh() {
    const response = await fetch(document.body.dataset.filled || location.href, { redirect: "error" });
    if (!response.ok) throw new Error(response.statusText);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    const opened = [...document.querySelectorAll("details[open]")].map((details) => details.id);
    for (const part of document.querySelectorAll("[data-live]")) part.replaceWith(fresh.getElementById(part.id));
    for (const id of opened) document.getElementById(id)?.setAttribute("open", "");
    document.body.dataset.refresh = fresh.body.dataset.refresh;
    showTimes();
    document.dispatchEvent(new Event("hpc:data"));
  }

  async function keepCurrent() {
    const update = async () => (document.getElementById("stale").hidden = await refresh().then(() => true, () => false));
    if (document.body.dataset.filled) await update();
    while (Number(document.body.dataset.refresh)) {
      await new Promise((resolve) => setTimeout(resolve, 1000 * document.body.dataset.refresh));
      // A refresh would take away text that is being selected.
      if (!document.hidden && getSelection().isCollapsed) await update();
    }
  }

  // The first change comes once the page is parsed. DOMContentLoaded would also wait for plotly.
  document.addEventListener("readystatechange", () => {
    showTimes();
    keepCurrent();
  }, { once: true });

  let parsed = { source: null, data: null };
  function data() {
    const source = document.getElementById("data");
    if (source !== parsed.source) parsed = { source, data: JSON.parse(source.textContent) };
    return parsed.data;
  }

  return { data, element, formatTime };
})();
