// This page stands in for the one that was asked for, so a reload leads there.
const form = document.querySelector("form");

for (const key of form.querySelectorAll("button[value]")) {
  key.addEventListener("click", () => {
    form.secret.value += key.value;
    form.secret.focus();
  });
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const body = new URLSearchParams(new FormData(form));
  const alert = form.querySelector("[role=alert]");
  form.reset();
  try {
    const response = await fetch(form.action, { method: "POST", body });
    if (response.ok) return location.reload();
    alert.textContent = (await response.json()).error;
  } catch {
    alert.textContent = "No answer. Try again in a moment.";
  }
  form.secret.focus();
});
