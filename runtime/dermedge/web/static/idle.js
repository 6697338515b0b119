// Tells the server that someone is here, and takes the page off the screen once the server would refuse it.
(() => {
  const LOOK_SECONDS = 15;
  let timer, locksAt = Infinity, toldAt = -Infinity;

  function leave() {
    document.body.replaceChildren();
    location.reload();
  }

  async function ask(method) {
    try {
      const response = await fetch("/access/idle", { method, signal: AbortSignal.timeout(5000) });
      if (response.status === 401) return leave();
      const { seconds } = await response.json();
      locksAt = seconds === null ? Infinity : performance.now() + 1000 * seconds;
      for (const button of document.querySelectorAll("[data-lock]")) button.hidden = seconds === null;
    } catch {
      // With the server away, a reload would strand the browser on its error page.
      if (performance.now() >= locksAt) document.body.replaceChildren("Locked. Waiting for dermedge to answer.");
    }
    clearTimeout(timer);
    timer = setTimeout(ask, Math.max(500, Math.min(1000 * LOOK_SECONDS, locksAt - performance.now())), "GET");
  }

  function tell() {
    const now = performance.now();
    if (locksAt === Infinity || now - toldAt < Math.min(5000, (locksAt - now) / 2)) return;
    toldAt = now;
    ask("POST");
  }

  for (const kind of ["pointerdown", "keydown", "wheel", "activity"]) {
    document.addEventListener(kind, (event) => event.target.closest?.("[data-lock]") || tell(), true);
  }
  document.addEventListener("click", (event) => {
    if (event.target.closest("[data-lock]")) fetch("/access/lock", { method: "POST" }).then(leave);
  });
  ask("GET");
})();
