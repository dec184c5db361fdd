// Not a module, so that it runs before the first paint. Airflow keeps its theme in a class and in localStorage.
{
  const system = matchMedia("(prefers-color-scheme: dark)");
  const airflow = window.frameElement?.ownerDocument.documentElement;
  const follow = () => {
    const chosen = localStorage.getItem("theme");
    const alone = chosen === "dark" || (chosen !== "light" && system.matches);
    document.documentElement.dataset.theme = (airflow ? airflow.classList.contains("dark") : alone) ? "dark" : "light";
    dispatchEvent(new Event("themechange"));
  };
  if (airflow) {
    const observer = new MutationObserver(follow);
    observer.observe(airflow, { attributeFilter: ["class"] });
    addEventListener("pagehide", () => observer.disconnect());
  }
  system.addEventListener("change", follow);
  addEventListener("storage", follow);
  follow();
}
