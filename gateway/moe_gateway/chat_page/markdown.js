// Markdown's blocks, as DOM nodes. Any prefix of a text renders, since replies arrive in pieces.

import { copyButton, element } from "./dom.js";
import { inline } from "./inline.js";

const DEEPEST = 12;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)])(?: +|$)/;
const DIVIDER_CELL = /^:?-+:?$/;

export function markdown(text) {
  return blocks(text.split(/\r\n?|\n/), 0);
}

// Each reader takes the lines and a position, and returns a node and the next position, or nothing.
const READERS = [code, heading, rule, quote, list, table, paragraph];

function blocks(lines, depth) {
  if (depth > DEEPEST) return [element("p", {}, [lines.join("\n")])];
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at++;
      continue;
    }
    let read;
    READERS.some((reader) => (read = reader(lines, at, depth + 1)));
    nodes.push(read[0]);
    at = read[1];
  }
  return nodes;
}

function until(lines, at, ends) {
  while (at < lines.length && !ends(lines[at], at)) at++;
  return at;
}

const indent = (line) => line.search(/[^ ]|$/);
const outdent = (line, spaces) => line.slice(Math.min(indent(line), spaces));
const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(line));

function code(lines, at) {
  const [, margin, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const closing = new RegExp(`^ {0,${margin.length + 3}}${fence[0]}{${fence.length},}\\s*$`);
  const end = until(lines, at + 1, (line) => closing.test(line));
  const text = lines.slice(at + 1, end).map((line) => outdent(line, margin.length));
  const body = element("code", {}, [text.join("\n")]);
  const caption = [element("span", {}, [language]), copyButton(() => body.textContent)];
  const parts = [element("figcaption", {}, caption), element("pre", {}, [body])];
  return [element("figure", {}, parts), end + 1];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  if (marks) return [element(`h${marks.length}`, {}, inline(text.replace(/ #+$/, ""))), at + 1];
}

function rule(lines, at) {
  if (RULE.test(lines[at])) return [element("hr"), at + 1];
}

function quote(lines, at, depth) {
  const end = until(lines, at, (line) => !QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  if (end > at) return [element("blockquote", {}, blocks(inner, depth)), end];
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return;
  const numbered = (item) => /\d/.test(item[2]);
  const node = numbered(first) ? element("ol", { start: parseInt(first[2]) }) : element("ul");
  for (let item = first; item && numbered(item) === numbered(first); ) {
    // Models nest by two spaces even under a number, so that much is enough.
    const outside = (line) => line.trim() && !line.startsWith("\t") && indent(line) < item[1].length + 2;
    const end = until(lines, at + 1, outside);
    const rest = lines.slice(at + 1, end).map((line) => outdent(line.replace(/^\t/, "    "), item[0].length));
    const text = lines[at].slice(item[0].length).replace(/^\[ \] /, "☐ ").replace(/^\[x\] /i, "☑ ");
    node.append(element("li", {}, blocks([text, ...rest], depth)));
    at = end;
    item = RULE.test(lines[at] ?? "") ? null : ITEM.exec(lines[at] ?? "");
  }
  return [node, at];
}

function cells(line) {
  const inner = line.trim().replace(/^\|/, "").replace(/(?<!\\)\|$/, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return false;
  const divider = cells(lines[at + 1]);
  return divider.length === cells(lines[at]).length && divider.every((cell) => DIVIDER_CELL.test(cell));
}

function table(lines, at) {
  if (!startsTable(lines, at)) return;
  const sides = cells(lines[at + 1]).map((c) => (!c.endsWith(":") ? "" : c[0] === ":" ? "center" : "right"));
  const row = (line, tag) => {
    const cell = (text, index) => element(tag, { className: sides[index] ?? "" }, inline(text));
    return element("tr", {}, cells(line).map(cell));
  };
  const end = until(lines, at + 2, (line) => !line.includes("|"));
  const body = lines.slice(at + 2, end).map((line) => row(line, "td"));
  return [element("table", {}, [row(lines[at], "th"), ...body]), end];
}

function paragraph(lines, at) {
  const end = until(lines, at + 1, (line, n) => !line.trim() || startsBlock(line) || startsTable(lines, n));
  return [element("p", {}, inline(lines.slice(at, end).join("\n"))), end];
}
