"use strict";
// Only a page of rows is ever in the document, so large models stay quick.
const PAGE = 200;
const element = (id) => document.getElementById(id);
const nodes = JSON.parse(element("data").textContent).map((row) => {
  const [name, op, device, partition, fusion, reason, next, note] = row;
  const text = [name, op, device, fusion, reason, note].join(" ").toLowerCase();
  return { name, op, device, partition, fusion, reason, next, note, text };
});
const buttons = [...document.querySelectorAll(".partition")];
let chosen = null;
let limit = PAGE;

function rowFor(node) {
  const row = document.createElement("tr");
  row.className = node.device;
  for (const text of [node.name, node.op, `${node.device.toUpperCase()} ${node.partition}`]) {
    row.insertCell().textContent = text;
  }
  const why = row.insertCell();
  const lines = [[node.fusion, ""], [node.reason, ""], [node.next, "quiet"], [node.note, "quiet"]];
  for (const [textContent, className] of lines.filter(([text]) => text)) {
    why.append(Object.assign(document.createElement("div"), { textContent, className }));
  }
  return row;
}

function show() {
  const terms = element("search").value.toLowerCase().split(/\s+/);
  const found = nodes.filter(
    (node) =>
      (chosen === null || node.partition === chosen) &&
      terms.every((term) => node.text.includes(term)),
  );
  element("rows").replaceChildren(...found.slice(0, limit).map(rowFor));
  const within = chosen === null ? "" : `, in partition ${chosen}`;
  const [some, all] = [found, nodes].map((list) => list.length.toLocaleString("en"));
  element("count").textContent = `${some} of ${all} nodes${within}`;
  element("more").hidden = found.length <= limit;
  element("clear").hidden = chosen === null;
  buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
}

function choose(partition) {
  chosen = partition;
  limit = PAGE;
  show();
}

buttons.forEach((button, index) =>
  button.addEventListener("click", () => {
    choose(index === chosen ? null : index);
    element("nodes").scrollIntoView({ block: "nearest" });
  }),
);
element("search").addEventListener("input", () => choose(chosen));
element("clear").addEventListener("click", () => choose(null));
element("more").addEventListener("click", () => {
  limit += 5 * PAGE;
  show();
});
show();
