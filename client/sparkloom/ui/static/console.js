// What the pages do beyond links and forms: keys, copying, and the box in which to try a model.

import { STOPPED, fetchPage, keepCurrent } from "./live.js";

keepCurrent();

addEventListener("keydown", (event) => {
  const { key, target } = event;
  const isTyping = target.matches("input:not([type=checkbox]), textarea, select");
  const hasModifier = event.ctrlKey || event.metaKey;
  const search = document.querySelector("input[type=search]");
  if (key === "/" && search && !isTyping && !hasModifier) {
    event.preventDefault();
    search.select();
    search.focus();
  }
  if (key === "Escape" && !isTyping) document.getElementById("back")?.click();
  if (key === "Enter" && hasModifier && target.matches("textarea")) target.form.requestSubmit();
});

addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  await navigator.clipboard.writeText(target.previousElementSibling.textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});

addEventListener("click", ({ target }) => {
  if (!target.matches("#compare button")) return;
  const ticked = new FormData(target.form).getAll("job").length;
  target.setCustomValidity(ticked < 2 ? "Tick at least two jobs." : "");
});

// A promotion may first compare two models on a whole table.
addEventListener("submit", ({ target, submitter }) => {
  if (target.method === "post" && target.closest(".confirmation") && submitter) submitter.textContent = "Working…";
});

const trying = document.querySelector("#try form");
const answer = document.getElementById("answer");

function note(text, kind) {
  answer.replaceChildren(Object.assign(document.createElement("p"), { textContent: text, className: kind }));
}

trying?.addEventListener("change", ({ target }) => {
  if (target.accept !== "image/*") return;
  const preview = trying.querySelector(".preview");
  URL.revokeObjectURL(preview.src);
  preview.hidden = true;
  preview.onload = () => (preview.hidden = false);
  if (target.files.length) preview.src = URL.createObjectURL(target.files[0]);
});

trying?.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (trying.ariaBusy) return;
  const body = new FormData(trying);
  const most = Number(trying.dataset.mostBytes);
  if (new Blob([...body.values()]).size > most) {
    return note(`The input is over the console's limit of ${most / 1e6} MB.`, "notice bad");
  }
  trying.ariaBusy = "true";
  note("Running. The first call loads the model.", "hint");
  try {
    const { response, page, problem } = await fetchPage(trying.action, { method: "POST", body });
    if (response.ok) answer.replaceChildren(...page.getElementById("answer").childNodes);
    else note(problem, "notice bad text");
  } catch {
    note(STOPPED, "notice bad");
  }
  trying.ariaBusy = null;
});
