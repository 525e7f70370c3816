// A chat, and a live view of the server. What the server sends only ever becomes text nodes.

const POLL_MS = 500;
const RATE_POINTS = 120;
const RATE_SPAN = 4; // Polls over which a rate is averaged.
const POOL_TILES = 256;

const $ = (id) => document.getElementById(id);
const clone = (id) => $(id).content.firstElementChild.cloneNode(true);
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const speed = (rate) => `${rate < 100 ? rate.toFixed(1) : whole(rate)} tokens/s`;

class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, options = {}) {
  const key = $("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Refusal("The API key has characters that cannot be sent.", 401);
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error may be anything.
  throw new Refusal(body?.error?.message ?? `HTTP ${response.status}`, response.status);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (held + value).split("\n");
    held = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}

// The chat.

// Drawn once a frame: a layout for each token would freeze the page on a fast stream.
class Turn {
  constructor(role) {
    this.message = { role, content: "" };
    this.reasoning = this.footer = this.error = "";
    this.element = clone("turn");
    this.element.className = role;
    $("turns").append(this.element);
  }

  add({ content, reasoning_content: reasoning }) {
    const details = this.element.querySelector("details");
    if (reasoning && !this.reasoning) Object.assign(details, { hidden: false, open: true });
    if (content && !this.message.content) details.open = false;
    this.reasoning += reasoning ?? "";
    this.message.content += content ?? "";
    this.show();
  }

  show(notes = {}) {
    Object.assign(this, notes);
    this.frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.frame = 0;
    const part = (selector) => this.element.querySelector(selector);
    extend(part(".reasoning"), this.reasoning);
    extend(part(".content"), this.message.content);
    extend(part(".error"), this.error);
    part("footer").textContent = this.footer;
    if (following) $("turns").scrollTop = $("turns").scrollHeight;
  }
}

// Unlike replacing the text, this keeps the reader's selection.
function extend(element, text) {
  const added = text.slice(element.textContent.length);
  if (added) element.append(added);
}

let messages = [];
let running = null; // The AbortController of the reply on its way.
let following = true; // False while the reader has scrolled up.
let context = Infinity; // In tokens, once /status has told it.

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
    parts.push(used >= context ? "the context is full" : "cut off at the limit on a reply's tokens");
  }
  return parts.join(" · ");
}

async function streamReply(turn, history, signal) {
  const body = JSON.stringify({ messages: history, stream: true });
  let tokens = 0;
  let firstAt = 0;
  for await (const chunk of events(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    if (chunk.error) throw new Error(chunk.error.message);
    const { delta, finish_reason: reason } = chunk.choices[0];
    turn.add(delta);
    if (chunk.timings) {
      turn.show({ footer: summary(chunk.timings, reason) });
    } else if (!delta.role) {
      firstAt ||= performance.now();
      const seconds = (performance.now() - firstAt) / 1000;
      const rate = seconds > 0.2 ? ` at ${speed(tokens / seconds)}` : "";
      turn.show({ footer: `${whole(++tokens)} tokens${rate}` });
    }
  }
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

async function send(event) {
  event.preventDefault();
  const text = $("prompt").value;
  if (running || !text.trim()) return;
  $("prompt").value = "";
  const history = messages; // "New chat" replaces it.
  const [question, answer] = [new Turn("user"), new Turn("assistant")];
  question.add({ content: text });
  answer.show({ footer: "waiting" });
  following = true;
  setRunning(new AbortController());
  try {
    await streamReply(answer, [...history, question.message], running.signal);
  } catch (error) {
    if (running.signal.aborted) {
      answer.show({ footer: `${answer.footer} · stopped` });
    } else {
      answer.show({ footer: "", error: error.message });
      if (!answer.message.content) $("prompt").value ||= text;
    }
  }
  // Many templates insist that the roles take turns.
  if (answer.message.content) history.push(question.message, answer.message);
  setRunning(null);
}

$("composer").addEventListener("submit", send);
$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
});
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  $("turns").replaceChildren();
  $("prompt").focus();
});
$("turns").addEventListener("scroll", ({ target }) => {
  following = target.scrollHeight - target.scrollTop - target.clientHeight < 60;
});

// The live view.

class Rate {
  constructor(id) {
    this.label = $(id);
    this.chart = this.label.closest("figure");
    this.counts = [];
    this.rates = Array(RATE_POINTS).fill(0);
  }

  add(count) {
    const now = performance.now() / 1000;
    this.counts = [...this.counts.slice(-RATE_SPAN), { count, at: now }];
    const [first] = this.counts;
    const rate = Math.max(0, (count - first.count) / (now - first.at) || 0);
    this.rates = [...this.rates.slice(1), rate];
    this.label.textContent = whole(rate);
    const top = Math.max(1, ...this.rates);
    const points = this.rates.map((value, x) => `${x},${40 - (38 * value) / top}`).join(" ");
    this.chart.querySelector("polyline").setAttribute("points", points);
    this.chart.querySelector("polygon").setAttribute("points", `0,40 ${points} ${RATE_POINTS - 1},40`);
  }
}

const generatedRate = new Rate("generated-rate");
const promptRate = new Rate("prompt-rate");

function children(parent, count, make) {
  if (parent.children.length !== count) parent.replaceChildren(...Array.from({ length: count }, make));
  return [...parent.children];
}

function showPool({ pages, pages_used: used, pages_cached: cached }) {
  const tiles = children($("pool"), Math.min(pages, POOL_TILES), () => document.createElement("i"));
  tiles.forEach((tile, index) => {
    const page = (index * pages) / tiles.length;
    tile.className = page < used ? "used" : page < used + cached ? "cached" : "";
  });
  $("pool-summary").textContent = `${whole(pages)} pages of 64 tokens`;
  $("pages-used").textContent = whole(used);
  $("pages-cached").textContent = whole(cached);
  $("pages-free").textContent = whole(pages - used - cached);
}

function showSlot(element, slot) {
  const [phase, count] = element.children;
  if (!slot) {
    element.removeAttribute("class");
    [phase.textContent, count.textContent] = ["idle", ""];
    return;
  }
  const done = `${Math.min(100, Math.floor((100 * slot.position) / slot.prompt_tokens))}%`;
  element.className = slot.decoding ? "decoding" : "reading";
  element.style.setProperty("--done", done);
  phase.textContent = slot.decoding ? "generating" : "prompt";
  count.textContent = slot.decoding ? whole(slot.generated_tokens) : done;
}

function showStatus(status) {
  const { slots } = status;
  context = status.context;
  $("model").textContent = `${status.model} · context of ${whole(status.context)} tokens`;
  generatedRate.add(status.generated_tokens);
  promptRate.add(status.prompt_tokens_computed);
  showPool(status);
  children($("slots"), slots.length, () => clone("slot")).forEach((li, i) => showSlot(li, slots[i]));
  const busy = slots.filter(Boolean).length;
  $("slots-summary").textContent = `${busy} of ${slots.length} running, ${whole(status.queued)} waiting`;
}

function showState(state) {
  if ($("state").textContent !== state) $("state").textContent = state;
  $("state").classList.toggle("live", state === "live");
  document.querySelector("aside").classList.toggle("stale", state !== "live");
}

let refusedKey = null; // It is not tried again: each try would be a line in the server's log.

async function poll() {
  const key = $("key").value;
  try {
    if (!document.hidden && key !== refusedKey) {
      showStatus(await (await call("status", { signal: AbortSignal.timeout(10000) })).json());
      refusedKey = null;
      showState("live");
    }
  } catch ({ status }) {
    if (status === 401) refusedKey = key;
    showState({ 401: key ? "wrong key" : "needs a key", 503: "not ready" }[status] ?? "offline");
  }
  setTimeout(poll, POLL_MS);
}

poll();
