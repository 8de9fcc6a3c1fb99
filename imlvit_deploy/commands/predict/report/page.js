"use strict";
// Users' text reaches the page only through the template's escaping, or as textContent.
const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");
const searchable = (text) => text.normalize("NFC").toLowerCase();

// The list

const grid = byId("cards");
const step = Number(byId("more").dataset.step);
const waiting = byId("waiting")?.content.children ?? [];
const cards = [...grid.querySelectorAll(".card"), ...waiting].map((element, rank) => ({
  element,
  rank,
  share: Number(element.dataset.share),
  title: searchable(element.querySelector(".title").textContent),
}));
const collator = new Intl.Collator(undefined, { numeric: true });
const orders = {
  score: (a, b) => a.rank - b.rank,
  share: (a, b) => b.share - a.share,
  name: (a, b) => collator.compare(a.title, b.title),
};
let listed = [];

function showMore() {
  const start = grid.childElementCount;
  grid.append(...listed.slice(start, start + step));
  byId("more").hidden = grid.childElementCount === listed.length;
}

function updateList() {
  const wanted = searchable(byId("filter").value.trim());
  const withEarlier = byId("earlier").checked;
  const matches = (element, text) => text.includes(wanted) && (withEarlier || !element.hasAttribute("data-earlier"));
  listed = cards
    .filter((card) => matches(card.element, card.title))
    .sort(orders[byId("sort").value])
    .map((card) => card.element);
  grid.replaceChildren();
  showMore();
  byId("shown").textContent = `${count(listed.length)} of ${count(cards.length)} images`;

  // A search for a file that was never screened must find it too.
  for (const section of document.querySelectorAll(".unscreened")) {
    let found = 0;
    for (const item of section.querySelectorAll("li")) {
      const names = [...item.querySelectorAll(".name, .folder")].map((part) => part.textContent);
      item.hidden = !matches(item, searchable(names.join(" ")));
      if (!item.hidden) found += 1;
    }
    section.querySelector(".matches").textContent = wanted ? ` (${count(found)} matching)` : "";
    if (wanted && listed.length === 0 && found > 0) section.open = true;
  }
}

for (const id of ["sort", "filter", "earlier"]) byId(id).addEventListener("input", updateList);
byId("more").addEventListener("click", showMore);
new IntersectionObserver(([button]) => button.isIntersecting && showMore(), { rootMargin: "600px" }).observe(byId("more"));
byId("controls").hidden = false;
updateList();

// The large view

const dialog = byId("view");
let position = 0;

function copies(card, selector) {
  return [...card.querySelectorAll(selector)].map((part) => part.cloneNode(true));
}

// Without the large pictures there is still the thumbnail, which is a heat map.
function showThumbnail(reason) {
  byId(reason).hidden = false;
  byId("photo").hidden = true;
  byId("show-heat").disabled = true;
  byId("heat").style.visibility = "visible";
  byId("heat").src = listed[position].querySelector("img").getAttribute("src");
}

function showPictures(view) {
  byId("no-folder").hidden = byId("no-view").hidden = true;
  byId("show-heat").disabled = false;
  dialog.style.setProperty("--ratio", view.width / view.height);
  // New elements, so that the last photo is never seen under this one's name while this one loads.
  for (const id of ["photo", "heat"]) {
    const image = Object.assign(new Image(), { id, alt: byId(id).alt });
    image.onerror = () => image.isConnected && byId("no-folder").hidden && showThumbnail("no-folder");
    byId(id).replaceWith(image);
    if (view[id]) image.src = view[id];
  }
  if (!view.photo) showThumbnail("no-view");
}

function showRegions(view) {
  const boxes = byId("boxes");
  boxes.setAttribute("viewBox", `0 0 ${view.width} ${view.height}`);
  boxes.replaceChildren();
  byId("regions").replaceChildren();
  for (const [x, y, width, height, pixels, mean, peak] of view.regions) {
    const box = boxes.appendChild(document.createElementNS(boxes.namespaceURI, "rect"));
    for (const [name, value] of Object.entries({ x, y, width, height })) box.setAttribute(name, value);
    const row = byId("regions").insertRow();
    for (const text of [`${x}, ${y}`, `${width}×${height}`, count(pixels), mean?.toFixed(2), peak?.toFixed(2)]) {
      row.insertCell().textContent = text ?? "–";
    }
    row.onpointerenter = () => box.classList.add("pointed");
    row.onpointerleave = () => box.classList.remove("pointed");
  }
  const part = view.regions.length < view.regionCount ? `, ${view.regions.length} of them shown` : "";
  byId("region-count").textContent = `Regions: ${count(view.regionCount)}${part}`;
}

function showLinks(view) {
  const labels = { original: "Original", mask: "Mask", probability: "Probabilities", overlay: "Overlay" };
  const links = Object.entries(view.links).map(([kind, href]) =>
    Object.assign(document.createElement("a"), { href, target: "_blank", textContent: labels[kind] }),
  );
  byId("links").replaceChildren(...links);
}

function openView(index) {
  const card = listed[index];
  if (!card) return;
  position = index;
  const view = JSON.parse(card.dataset.view);
  byId("view-title").replaceChildren(...copies(card, ".title"));
  byId("facts").replaceChildren(...copies(card, ".figures, small, .tag"));
  showPictures(view);
  showRegions(view);
  showLinks(view);
  byId("previous").disabled = index === 0;
  byId("next").disabled = index === listed.length - 1;
  if (!dialog.open) dialog.showModal();
}

grid.addEventListener("click", (event) => openView(listed.indexOf(event.target.closest(".card"))));
byId("previous").addEventListener("click", () => openView(position - 1));
byId("next").addEventListener("click", () => openView(position + 1));
byId("close").addEventListener("click", () => dialog.close());
document.addEventListener("keydown", (event) => {
  const control = { ArrowLeft: "previous", ArrowRight: "next", h: "show-heat", r: "show-boxes" }[event.key];
  if (dialog.open && control && !event.altKey && !event.ctrlKey && !event.metaKey) byId(control).click();
});
