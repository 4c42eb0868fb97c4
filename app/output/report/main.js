// Builds the page. The address ends in the selected tensor's name, so that a link can point at it.

function showTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const { dataset } = document.documentElement;
  function use(isDark) {
    dataset.theme = isDark ? "dark" : "light";
    fill(byId("theme"), isDark ? "Light" : "Dark").setAttribute("aria-label", `Use the ${isDark ? "light" : "dark"} theme`);
    document.dispatchEvent(new Event("themechange"));
  }
  system.addEventListener("change", () => use(system.matches));
  byId("theme").addEventListener("click", () => use(dataset.theme !== "dark"));
  use(system.matches);
}

function followAddress() {
  const named = () => memberNamed.get(new URLSearchParams(location.hash.slice(1)).get("name"));
  selectionListeners.push((member, origin) => {
    if (origin !== "start") location.replace(`#${new URLSearchParams({ name: member.name })}`);
  });
  window.addEventListener("hashchange", () => named() && named() !== selected && select(named(), "link"));
  if (named()) return select(named(), "link");
  // An op of few operands makes the clearest first example.
  const appeal = (subject) => (subject.operands?.length <= 3 ? timeOf(subject) : 0);
  const costliest = plan.subjects.reduce((a, b) => (a && appeal(a) >= appeal(b) ? a : b), null);
  if (costliest) select(costliest.members[0], "start");
}

showTheme();
showHeadline();
showModules();
showRivals();
showPeak();
showCollectives();
showInspector();
showTimeline();
showSchedule();
showSearch();
followAddress();
