// Markdown within a line: code, emphasis and links. HTML stays text, and an image becomes a link.

import { element } from "./dom.js";

const DEEPEST = 6;
const WORD = String.raw`[\p{L}\p{N}_]`;
// Spans are bounded, so that a text full of unclosed marks takes linear time.
const SPAN = String.raw`(?:\x60[^\x60]{1,200}\x60|\\.|[^\\\x60]){1,1000}?`;
const TOKEN = new RegExp(
  [
    String.raw`\\(?<escaped>[!-\/:-@\[-\x60\{-~])`,
    String.raw`(?<!\x60)(?<ticks>\x60{1,8})(?!\x60)(?<code>.{1,2000}?)(?<!\x60)\k<ticks>(?!\x60)`,
    String.raw`!?\[(?<label>[^\[\]]{0,500})\]\((?<target>(?:[^\s\(\)]|\([^\s\(\)]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)`,
    String.raw`<(?<bracketed>https?:\/\/[^\s<>]{1,2000})>`,
    String.raw`(?<bare>https?:\/\/[^\s<>"\x60]{0,2000}[^\s<>"\x60.,;:!?'*_~\)\]])`,
    String.raw`\*\*\*(?![\s*])(?<both>${SPAN})(?<![\s*])\*\*\*`,
    String.raw`\*\*(?!\s)(?<strong>${SPAN})(?<!\s)\*\*(?!\*)`,
    String.raw`(?<!${WORD})__(?![\s_])(?<strong_>${SPAN})(?<!\s)__(?!${WORD})`,
    String.raw`(?<![*\d])\*(?![\s*])(?<em>${SPAN})(?<![\s*])\*(?!\*)`,
    String.raw`(?<!${WORD})_(?![\s_])(?<em_>${SPAN})(?<!\s)_(?!${WORD})`,
    String.raw`~~(?![\s~])(?<del>${SPAN})(?<!\s)~~`,
    String.raw`(?<lineBreak><br ?\/?>)`,
  ].join("|"),
  "gsu",
);

export function inline(text, depth = 0) {
  if (depth > DEEPEST) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(TOKEN)) {
    nodes.push(text.slice(end, match.index), span(match, depth + 1));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span({ 0: source, groups: found }, depth) {
  const wrap = (tag, text) => element(tag, {}, inline(text, depth));
  if (found.escaped) return found.escaped;
  if (found.code) return element("code", {}, [found.code.replace(/^ (.+) $/s, "$1")]);
  if (found.target) return link(found.target, inline(found.label || found.target, depth), source);
  if (found.both) return element("strong", {}, [wrap("em", found.both)]);
  if (found.strong ?? found.strong_) return wrap("strong", found.strong ?? found.strong_);
  if (found.em ?? found.em_) return wrap("em", found.em ?? found.em_);
  if (found.del) return wrap("del", found.del);
  if (found.lineBreak) return element("br");
  return link(found.bracketed ?? found.bare, [found.bracketed ?? found.bare], source);
}

function link(href, children, source) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return source;
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
}
