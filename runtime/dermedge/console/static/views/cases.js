// Searching and filtering the cases.

import { get } from "../api.js";
import { button, el, empty, fill, input } from "../dom.js";
import { tile } from "../parts/tile.js";
import { state } from "../state.js";

const PAGE = 30;
const FILTERS = {
  "": "All cases",
  unlabelled: "Unlabelled",
  labelled: "Labelled",
  referred: "Flagged for referral",
  corrected: "Corrected",
  histopathology: "With histopathology",
  "worth-labelling": "Worth labelling",
  suspect: "Label looks wrong",
};
const RANKINGS = ["worth-labelling", "suspect"];
const wanted = { search: "", only: "", label: "" }; // outlives the view, for the way back from a case

export default async function cases(signal) {
  const grid = el("div.tiles");
  const footer = el("footer");
  let loading;

  function control(key, node) {
    node.value = wanted[key];
    node.addEventListener("input", () => {
      wanted[key] = node.value;
      return load();
    });
    return node;
  }

  const choice = (name, options) => el("select", { "aria-label": name }, options.map(([value, text]) => el("option", { value }, text)));
  const search = control("search", input({ type: "search", "aria-label": "Search", placeholder: "Patient, lesion, note or number" }));
  const only = control("only", choice("Show", Object.entries(FILTERS)));
  const label = control("label", choice("Label", [["", "Any label"], ...state.classes.map((own) => [own.name, own.full_name])]));

  async function load(before) {
    loading?.abort();
    loading = new AbortController();
    const ranked = (search.disabled = label.disabled = RANKINGS.includes(wanted.only));
    const query = ranked ? { only: wanted.only, limit: PAGE } : { ...wanted, before, limit: PAGE + 1 };
    const found = await get("cases", query, AbortSignal.any([signal, loading.signal]));
    const tiles = found.slice(0, PAGE).map(tile);
    if (before) {
      grid.append(...tiles);
      tiles[0]?.focus();
    } else fill(grid, tiles);
    const advice = Object.values(wanted).some(Boolean) ? "Try another search or filter." : "Capture or upload one in Examine.";
    fill(footer, found.length > PAGE && button("Show older", () => load(found[PAGE - 1].number)), !grid.firstChild && empty("No cases", advice));
  }

  await load();
  return [el("header.bar", {}, search, only, label), grid, footer];
}
