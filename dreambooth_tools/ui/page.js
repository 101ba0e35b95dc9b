// Runs once for each part of parts.html, as `element`. `trigger` sends an event to the server.
const nameOf = (target) => target.closest("[data-name]").dataset.name;

function saveCaption(field) {
  if (field.typedFor) trigger("click", { act: "edit", name: field.typedFor, caption: field.value });
  field.typedFor = null;
}

element.addEventListener("click", ({ target }) => {
  const button = target.closest("button[data-act]");
  if (button) trigger("click", { act: button.dataset.act, name: nameOf(button) });
});
element.addEventListener("input", ({ target }) => {
  if (target.type === "checkbox") trigger("click", { act: "edit", name: nameOf(target), used: target.checked });
  else target.typedFor = nameOf(target);
});
element.addEventListener("focusout", ({ target }) => saveCaption(target));

// gradio reuses a card's elements for whichever photo comes to its place, and leaves what was typed or ticked in them.
new MutationObserver((changes) => {
  const changed = changes.map(({ target }) => (target.closest ? target : target.parentElement));
  for (const card of new Set(changed.map((each) => each?.closest(".photos li")).filter(Boolean))) {
    const [box, field] = card.querySelectorAll("input, textarea");
    box.checked = box.defaultChecked;
    if (field.typedFor && field.typedFor !== card.dataset.name) field.blur();
    if (!field.typedFor) field.value = field.defaultValue;
  }
}).observe(element, { subtree: true, attributes: true, childList: true, characterData: true });
