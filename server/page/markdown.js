// Markdown as elements. marked only splits the text into tokens and CodeMirror only names the parts
// of code, so a model's text becomes text nodes and is never parsed as HTML.

import { clone } from "./common.js";

const { marked, CodeMirror } = globalThis; // A build may lack them.
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', "#39": "'", nbsp: "\u00a0" };
const PLAIN_TAGS = { paragraph: "p", blockquote: "blockquote", strong: "strong", em: "em", del: "del" };
const MAX_HIGHLIGHTED = 50_000; // Characters. A block that grows is highlighted again in each frame.

// marked's tokens hold their text escaped.
const unescape = (text) => text.replace(/&(#39|[a-z]+);/g, (all, name) => (Object.hasOwn(ENTITIES, name) ? ENTITIES[name] : all));

function element(tag, children, properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

const inner = (token) => token.tokens?.map(build) ?? [unescape(token.text)];

export async function copy(button, text) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // Plain HTTP beyond this machine has no clipboard API.
    const field = document.body.appendChild(element("textarea", [], { value: text }));
    field.select();
    document.execCommand("copy");
    field.remove();
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function code({ text, lang }) {
  const block = clone("code");
  const language = (lang ?? "").split(/\s/)[0].toLowerCase();
  block.querySelector("span").textContent = language;
  block.querySelector("button").addEventListener("click", ({ target }) => copy(target, text));
  const mode = CodeMirror.findModeByName(language) ?? CodeMirror.findModeByExtension(language);
  const lines = block.querySelector("code");
  if (!mode || text.length > MAX_HIGHLIGHTED) {
    lines.append(text);
    return block;
  }
  CodeMirror.runMode(text, mode.mime ?? mode.mimes[0], (piece, style) => {
    lines.append(style ? element("span", [piece], { className: style.replace(/\S+/g, "cm-$&") }) : piece);
  });
  return block;
}

// An image is only linked: fetching it would tell its site what the model put into the address.
function link(token) {
  const label = token.type === "image" ? [unescape(token.text) || token.href] : inner(token);
  if (!/^(https?:\/\/|mailto:)/i.test(token.href)) return element("span", label);
  return element("a", label, { href: token.href, target: "_blank", rel: "noopener noreferrer" });
}

function list({ ordered, start, items }) {
  const entries = items.map((item) => element("li", [item.task ? (item.checked ? "☑ " : "☐ ") : "", ...inner(item)]));
  return ordered ? element("ol", entries, { start }) : element("ul", entries);
}

function table({ header, align, rows }) {
  const row = (tag, cells) => element("tr", cells.map((cell, i) => element(tag, inner(cell), { className: align[i] ?? "" })));
  return element("table", [row("th", header), ...rows.map((cells) => row("td", cells))]);
}

function build(token) {
  switch (token.type) {
    case "space": return element("span", []);
    case "text": case "escape": return element("span", inner(token));
    case "heading": return element(`h${Math.min(token.depth + 2, 6)}`, inner(token));
    case "codespan": return element("code", inner(token));
    case "br": case "hr": return element(token.type, []);
    case "code": return code(token);
    case "link": case "image": return link(token);
    case "list": return list(token);
    case "table": return table(token);
    default:
      if (token.type in PLAIN_TAGS) return element(PLAIN_TAGS[token.type], inner(token));
      return plain(token.raw);
  }
}

const plain = (text) => element("span", [text], { className: "plain" });
const sources = new WeakMap(); // The Markdown of each block that is shown.

// Blocks that have not changed stay, and the reader's selection with them.
export function showMarkdown(parent, text) {
  try {
    const tokens = marked.lexer(text, { gfm: true, breaks: true, mangle: false });
    tokens.forEach((token, index) => {
      const old = parent.children[index];
      if (old && sources.get(old) === token.raw) return;
      const block = build(token);
      sources.set(block, token.raw);
      old ? old.replaceWith(block) : parent.append(block);
    });
    while (parent.children.length > tokens.length) parent.lastChild.remove();
  } catch {
    parent.replaceChildren(plain(text)); // There is no marked, or the text nests too deeply for it.
  }
}
