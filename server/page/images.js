// The images of the next message: pasted, dropped or picked. Each is a data: URL.

import { $, clone } from "./common.js";

const SENT_AS_IS = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// A larger file is scaled down, as the browser keeps only about 5 MB of conversations.
const MAX_BYTES = 300_000;
const MAX_SIDE = 1536;

let attached = [];

export const thumbnail = (src) => Object.assign(new Image(), { src, alt: "An attached image" });

export function attach(images) {
  attached = [...attached, ...images];
  const entry = (src, index) => {
    const item = clone("attachment");
    item.prepend(thumbnail(src));
    item.querySelector("button").addEventListener("click", () => attach(takeAttached().toSpliced(index, 1)));
    return item;
  };
  $("attached").replaceChildren(...attached.map(entry));
}

export function takeAttached() {
  $("attached").replaceChildren();
  $("unreadable").textContent = "";
  return attached.splice(0);
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function read(file) {
  const image = thumbnail(await dataUrl(file));
  await image.decode();
  if (file.size <= MAX_BYTES && SENT_AS_IS.includes(file.type)) return image.src;
  const scale = Math.min(1, MAX_SIDE / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(image, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.85);
}

async function attachFiles(files) {
  $("unreadable").textContent = "";
  for (const file of files) {
    try {
      attach([await read(file)]);
    } catch {
      $("unreadable").textContent = `${file.name} is not an image that this browser can read.`;
    }
  }
}

// Office programs copy a picture of a text along with the text.
function receive(event, transfer) {
  if (!transfer.files.length || (event.type === "paste" && transfer.types.includes("text/rtf"))) return;
  event.preventDefault();
  attachFiles([...transfer.files]);
}

$("attach").addEventListener("click", () => $("files").click());
$("files").addEventListener("change", ({ target }) => {
  attachFiles([...target.files]);
  target.value = "";
});
$("prompt").addEventListener("paste", (event) => receive(event, event.clipboardData));
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => receive(event, event.dataTransfer));
