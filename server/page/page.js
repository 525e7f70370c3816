// The chat.

import { $, call, clone, events, speed, whole } from "./common.js";
import { attach, takeAttached, thumbnail } from "./images.js";
import { chosenModel, server } from "./live.js";
import { copy, showMarkdown } from "./markdown.js";
import { download, forget, newChat, save, savedChats } from "./storage.js";

const form = $("settings");
const formValues = () => Object.fromEntries(new FormData(form));

let chat = newChat(formValues());
let running = null; // The AbortController of the reply on its way.
let following = true; // False while the reader has scrolled up.

// Drawn once a frame: a layout for each token would freeze the page on a fast stream.
class Turn {
  constructor(message) {
    this.message = message;
    this.error = "";
    this.element = clone("turn");
    this.element.className = message.role;
    const on = (selector, act) => this.part(selector).addEventListener("click", act);
    on(".copy", ({ target }) => copy(target, message.content));
    on(".edit", () => this.setEditing(true));
    on(".cancel", () => this.setEditing(false));
    on(".apply", () => this.applyEdit());
    on(".regenerate", () => answer(this.before()));
    this.part(".images").append(...(message.images ?? []).map(thumbnail));
    $("turns").append(this.element);
    this.draw();
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  before() {
    return chat.messages.slice(0, chat.messages.indexOf(this.message));
  }

  setEditing(editing) {
    this.element.classList.toggle("editing", editing);
    this.part("textarea").value = this.message.content;
    this.part("textarea").focus();
  }

  // A question is asked again. An answer is only corrected.
  applyEdit() {
    const content = this.part("textarea").value;
    if (running || !(content.trim() || this.message.images?.length)) return;
    if (this.message.role === "user") return answer([...this.before(), { ...this.message, content }]);
    this.message.content = content;
    keep(chat);
    showTurns(chat.messages);
  }

  add({ content, reasoning_content: reasoning }) {
    this.message.reasoning += reasoning ?? "";
    this.message.content += content ?? "";
    this.show();
  }

  show(footer = this.message.footer) {
    this.message.footer = footer;
    this.frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.frame = 0;
    const { role, content, reasoning = "", footer = "" } = this.message;
    this.part("details").hidden = !reasoning;
    extend(this.part(".reasoning"), reasoning);
    (role === "user" ? extend : showMarkdown)(this.part(".content"), content);
    extend(this.part(".error"), this.error);
    this.part("footer").textContent = footer;
    if (following) $("turns").scrollTop = $("turns").scrollHeight;
  }
}

// Unlike replacing the text, this keeps the reader's selection.
function extend(element, text) {
  const added = text.slice(element.textContent.length);
  if (added) element.append(added);
}

function showTurns(messages) {
  $("turns").replaceChildren();
  return messages.map((message) => new Turn(message));
}

function summary(timings, reason) {
  const parts = [`${whole(timings.predicted_n)} tokens at ${speed(timings.predicted_per_second)}`];
  if (timings.draft_n) {
    const percent = (100 * timings.draft_n_accepted) / timings.draft_n;
    parts.push(`${whole(percent)}% of ${whole(timings.draft_n)} drafts accepted`);
  }
  parts.push(`prompt of ${whole(timings.prompt_n)} at ${speed(timings.prompt_per_second)}`);
  if (timings.cache_n) parts.push(`${whole(timings.cache_n)} from the cache`);
  if (reason === "length") {
    const used = timings.cache_n + timings.prompt_n + timings.predicted_n;
    parts.push(used >= server.context ? "the context is full" : "cut off at the limit on a reply's tokens");
  }
  return parts.join(" · ");
}

function asSent({ role, content, images = [] }) {
  if (!images.length) return { role, content };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, { type: "text", text: content }] };
}

// A setting that is left blank is not sent, so the server's default holds.
function requestFor(history) {
  const { system, reasoning_effort: effort, ...numbers } = formValues();
  const messages = history.map(asSent);
  if (system.trim()) messages.unshift({ role: "system", content: system });
  const request = { ...chosenModel(), messages, stream: true, reasoning_effort: effort || undefined };
  for (const [name, value] of Object.entries(numbers)) if (value) request[name] = Number(value);
  return request;
}

async function streamReply(turn, history, signal) {
  const body = JSON.stringify(requestFor(history));
  let tokens = 0;
  let firstAt = 0;
  for await (const chunk of events(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    if (chunk.error) throw new Error(chunk.error.message);
    const { delta, finish_reason: reason } = chunk.choices[0];
    turn.add(delta);
    if (chunk.timings) {
      turn.show(summary(chunk.timings, reason));
    } else if (!delta.role) {
      firstAt ||= performance.now();
      const seconds = (performance.now() - firstAt) / 1000;
      const rate = seconds > 0.2 ? ` at ${speed(tokens / seconds)}` : "";
      turn.show(`${whole(++tokens)} tokens${rate}`);
    }
  }
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  $("turns").classList.toggle("busy", Boolean(running));
}

// `history` and its reply replace the conversation, unless no reply comes: many templates insist
// that the roles take turns. Returns whether one came.
async function answer(history) {
  const own = chat; // Another may be opened meanwhile.
  const reply = { role: "assistant", content: "", reasoning: "", footer: "waiting" };
  following = true;
  const turn = showTurns([...history, reply]).at(-1);
  setRunning(new AbortController());
  try {
    await streamReply(turn, history, running.signal);
  } catch (error) {
    if (!running.signal.aborted) turn.error = error.message;
    turn.show(turn.error ? "" : `${reply.footer} · stopped`);
  }
  setRunning(null);
  const came = Boolean(reply.content || reply.reasoning);
  if (came) {
    own.messages = [...history, reply];
    keep(own);
  } else if (own === chat) {
    showTurns(own.messages);
    turn.part(".actions").remove();
    $("turns").append(turn.element);
  }
  return came;
}

async function send(event) {
  event.preventDefault();
  const content = $("prompt").value;
  const images = running ? [] : takeAttached();
  if (running || !(content.trim() || images.length)) return;
  $("prompt").value = "";
  if (await answer([...chat.messages, { role: "user", content, images }])) return;
  $("prompt").value ||= content;
  attach(images);
}

// Saved conversations.

function keep(changed) {
  if (changed.messages.length) $("unsaved").hidden = save(changed);
  showSaved();
}

function open(other) {
  running?.abort();
  chat = other;
  form.reset();
  for (const field of form.elements) field.value = chat.settings?.[field.name] ?? field.value;
  following = true;
  showTurns(chat.messages);
  showSaved();
  $("drawer").classList.remove("open");
}

function savedEntry(saved) {
  const entry = clone("saved-chat");
  const [title, exporter, remover] = entry.children;
  title.textContent = saved.messages[0].content.slice(0, 80) || "An image";
  entry.classList.toggle("current", saved.id === chat.id);
  title.addEventListener("click", () => open(saved));
  exporter.addEventListener("click", () => download(saved));
  remover.addEventListener("click", () => {
    if (!confirm("Delete this conversation?")) return;
    forget(saved);
    saved.id === chat.id ? open(newChat(formValues())) : showSaved();
  });
  return entry;
}

function showSaved() {
  $("saved").replaceChildren(...savedChats().map(savedEntry));
}

$("composer").addEventListener("submit", send);
$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
});
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", () => {
  open(newChat(formValues()));
  $("prompt").focus();
});
$("menu").addEventListener("click", () => $("drawer").classList.toggle("open"));
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("change", () => keep(Object.assign(chat, { settings: formValues() })));
addEventListener("storage", showSaved);
$("turns").addEventListener("scroll", ({ target }) => {
  following = target.scrollHeight - target.scrollTop - target.clientHeight < 60;
});

open(savedChats()[0] ?? chat);
