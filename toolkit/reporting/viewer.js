"use strict";
const element = (id) => document.getElementById(id);
const { step, unit, windows, pictures } = JSON.parse(element("viewer").textContent);

for (const picture of pictures) {
  const bytes = Uint8Array.from(atob(picture.pixels), (letter) => letter.charCodeAt(0));
  picture.values = new Int16Array(bytes.buffer);
}

function paint(id, { width, height }, low, high, valueAt) {
  const canvas = Object.assign(element(id), { width, height });
  const image = new ImageData(width, height);
  for (let i = 0; i < width * height; i++) {
    image.data.fill(((valueAt(i) * step - low) / (high - low)) * 255, 4 * i, 4 * i + 3);
    image.data[4 * i + 3] = 255;
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function wipe() {
  const share = element("slider").value;
  element("after").style.clipPath = `inset(0 0 0 ${share}%)`;
  element("divide").style.left = `${share}%`;
}

function draw() {
  const picture = pictures[element("picture").selectedIndex];
  const [low, high, reach] = windows[element("window").selectedIndex];
  const { values } = picture;
  const after = values.length / 2;
  paint("before", picture, low, high, (i) => values[i]);
  paint("after", picture, low, high, (i) => values[after + i]);
  paint("removed", picture, -reach, reach, (i) => values[i] - values[after + i]);
  element("ends").textContent = `${low} to ${high} ${unit}`;
  element("reach").textContent = `${-reach} to ${reach} ${unit}`;
}

element("picture").addEventListener("change", draw);
element("window").addEventListener("change", draw);
element("slider").addEventListener("input", wipe);
draw();
wipe();
