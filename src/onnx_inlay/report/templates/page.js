"use strict";
// The address holds the filters, and everything is drawn from it. Back and reload then just work.
// Only a page of rows is ever in the document, so large models stay quick.
const PAGE = 200;
const element = (id) => document.getElementById(id);
const { nodes, groups } = JSON.parse(element("data").textContent);
const buttons = [...document.querySelectorAll("[data-group]")];
const form = element("filters");
const filters = () => new URLSearchParams(location.hash.slice(1));
let limit = PAGE;
let cameFrom = null;

for (const node of nodes) {
  node.text = [node.name, node.op, node.where, ...node.why, ...node.aside].join(" ").toLowerCase();
}

function matching(asked) {
  const group = Object.hasOwn(groups, asked.get("group")) && new Set(groups[asked.get("group")].rows);
  const terms = (asked.get("search") ?? "").toLowerCase().split(/\s+/);
  const found = nodes.filter(
    (node, position) =>
      (!group || group.has(position)) &&
      ["device", "op"].every((key) => !asked.get(key) || node[key] === asked.get(key)) &&
      !(asked.get("folded") && node.folded) &&
      terms.every((term) => node.text.includes(term)),
  );
  return asked.get("sort") ? found.sort((a, b) => b.macs - a.macs) : found;
}

function rowFor(node) {
  const row = document.createElement("tr");
  row.className = node.device;
  for (const text of [node.name, node.op, node.where, node.work]) {
    row.insertCell().textContent = text;
  }
  const cell = row.insertCell();
  for (const [lines, className] of [[node.why, ""], [node.aside, "quiet"]]) {
    for (const textContent of lines) {
      cell.append(Object.assign(document.createElement("div"), { textContent, className }));
    }
  }
  return row;
}

function draw(most = limit) {
  const asked = filters();
  const found = matching(asked);
  const group = asked.get("group");
  element("rows").replaceChildren(...found.slice(0, most).map(rowFor));
  const [some, all] = [found, nodes].map((list) => list.length.toLocaleString("en"));
  const within = Object.hasOwn(groups, group) ? `: ${groups[group].title}` : "";
  element("count").textContent = `${some} of ${all}${within}`;
  element("ungroup").hidden = !within;
  element("empty").hidden = found.length > 0;
  const others = [...asked].filter(([key]) => !["group", "sort"].includes(key));
  element("filtered").hidden = !others.length;
  element("filtered").textContent = `Filtered by ${others.map((pair) => pair.join(": ")).join(", ")}.`;
  element("more").hidden = found.length <= most;
  element("more").textContent = `Show more: ${(found.length - most).toLocaleString("en")} not shown`;
  for (const button of buttons) {
    button.setAttribute("aria-pressed", button.dataset.group === group);
  }
}

function followTheAddress() {
  const asked = filters();
  for (const id of ["search", "device", "op", "sort"]) {
    element(id).value = asked.get(id) ?? "";
  }
  element("folded").checked = asked.has("folded");
  limit = PAGE;
  draw();
}

function go(entries, method = "pushState") {
  const asked = new URLSearchParams(entries.filter(([, value]) => value));
  const isNew = `${asked}` !== `${filters()}`;
  history[isNew ? method : "replaceState"](null, "", `#${asked}`);
  followTheAddress();
}

for (const button of buttons) {
  button.addEventListener("click", () => {
    go([["group", button.dataset.group], ["sort", element("sort").value]]);
    cameFrom = button;
    element("count").focus({ preventScroll: true });
    element("nodes").scrollIntoView();
  });
}
form.addEventListener("input", (event) => {
  const stillTyping = event.target.id === "search" && filters().has("search");
  go([["group", filters().get("group")], ...new FormData(form)], stillTyping ? "replaceState" : undefined);
});
form.addEventListener("submit", (event) => event.preventDefault());
element("ungroup").addEventListener("click", () => go([...filters()].filter(([key]) => key !== "group")));
element("clear").addEventListener("click", () => go([]));
element("more").addEventListener("click", () => {
  const firstNew = limit;
  limit += 5 * PAGE;
  draw();
  Object.assign(element("rows").rows[firstNew], { tabIndex: -1 }).focus();
});
addEventListener("popstate", () => {
  followTheAddress();
  if (!filters().has("group")) cameFrom?.focus();
});
addEventListener("pageshow", followTheAddress);
addEventListener("beforeprint", () => draw(nodes.length));
addEventListener("afterprint", () => draw());
followTheAddress();
if (filters().has("group")) element("nodes").scrollIntoView();
for (const list of document.querySelectorAll(".scrolls")) {
  if (list.scrollHeight > list.clientHeight) {
    const textContent = `Scroll this to see all ${list.dataset.count ?? list.children.length}.`;
    list.after(Object.assign(document.createElement("p"), { textContent, className: "cut quiet" }));
  }
}
