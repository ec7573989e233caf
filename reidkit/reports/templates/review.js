"use strict";
const main = document.querySelector("main");
const panels = [...main.children];
const questions = panels.map(panel => JSON.parse(panel.dataset.question));
const about = JSON.parse(main.dataset.about);
const storageKey = `reidkit-review-${main.dataset.key}`;

// The only state is the list of [question, answer] in the order given. All else follows from it, so undo is a pop.
const given = () => JSON.parse(localStorage.getItem(storageKey) ?? "[]");
const pairKey = ({ first, second }) => JSON.stringify([first, second].sort());

function knowledge() {
  const junk = new Set(), answers = new Map();
  for (const [place, answer] of given()) {
    if (answer === "first" || answer === "second") junk.add(questions[place][answer]);
    else answers.set(pairKey(questions[place]), answer);
  }
  const open = questions.findIndex(each => !(junk.has(each.first) || junk.has(each.second) || answers.has(pairKey(each))));
  return { junk, answers, done: open < 0 ? questions.length : open };
}

function show() {
  const { done } = knowledge();
  panels.forEach((panel, place) => { panel.hidden = place !== done; });
  document.getElementById("status").textContent = done < questions.length
    ? `Pair ${done + 1} of ${questions.length}`
    : `All ${questions.length} pairs are answered. Press W to save them.`;
}

function keep(entries) {
  localStorage.setItem(storageKey, JSON.stringify(entries));
  show();
}

function answer(word) {
  const { done } = knowledge();
  if (done < questions.length) keep([...given(), [done, word]]);
}

// Junk wins over an earlier answer about the same image, since training refuses a file that holds both.
function rows() {
  const { junk, answers, done } = knowledge();
  const asked = questions.slice(0, done).map(each => {
    const word = junk.has(each.first) ? "junk" : junk.has(each.second) ? "different" : answers.get(pairKey(each));
    return [each.first, each.second, word === "unsure" ? "" : word, each.sample];
  });
  const others = [...junk].filter(name => !asked.some(([first]) => first === name));
  return [...asked, ...others.map(name => [name, name, "junk", "chosen"])];
}

function save() {
  // A spreadsheet would run a cell that starts like a formula, and reads UTF-8 only after a byte order mark.
  const path = name => (/^[\p{L}\p{N}]/u.test(name) ? name : `./${name}`);
  const table = [
    ["first", "second", "answer", "sample", ...Object.keys(about)],
    ...rows().map(([first, second, ...rest]) => [path(first), path(second), ...rest, ...Object.values(about)]),
  ];
  const lines = table.map(row => row.map(cell => `"${cell.replaceAll('"', '""')}"`).join(",") + "\r\n");
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "answers.csv" }).click();
}

const buttons = [...document.querySelectorAll("button")];
const actions = { undo: () => keep(given().slice(0, -1)), save };
for (const button of buttons) button.addEventListener("click", actions[button.id] ?? (() => answer(button.dataset.answer)));
document.addEventListener("keydown", event => {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  buttons.find(button => button.dataset.key === event.key.toLowerCase())?.click();
});
window.addEventListener("storage", show);
show();
