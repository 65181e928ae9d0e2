"use strict";
// Geometry is in the room frame: meters, z up. User text is only ever assigned to textContent.
const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const { reach: pointScale, cut: initialClipHeight, faint: outlineColor, pictures: thumbnails } = data;
const decodeBase64 = (text) => Uint8Array.from(atob(text), (char) => char.charCodeAt(0));
const formatColor = (color) => `rgb(${color})`;
const addScaled = (a, b, scale = 1) => a.map((value, i) => value + scale * b[i]);
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const computeCentroid = (points) =>
  points.reduce((sum, point) => addScaled(sum, point, 1 / points.length), [0, 0, 0]);
const NEAR_PLANE_M = 0.05;
const FOCAL_LENGTH_RATIO = 1.2; // relative to the shorter side of the canvas

const [minCorner, maxCorner] = data.bounds;
const diagonal = Math.hypot(...addScaled(maxCorner, minCorner, -1));
const orbit = { target: computeCentroid(data.bounds), distance: 1.2 * diagonal + 0.5, yaw: -2.0, pitch: 0.95 };
let answer = data.answers[0], selectedIndex = 0;

// Returns the camera's right, down and forward axes and its position.
function computeCamera() {
  const { yaw, pitch } = orbit, { cos, sin } = Math;
  const back = [cos(yaw) * cos(pitch), sin(yaw) * cos(pitch), sin(pitch)];
  const down = [cos(yaw) * sin(pitch), sin(yaw) * sin(pitch), -cos(pitch)];
  const axes = [[-sin(yaw), cos(yaw), 0], down, back.map((value) => -value)];
  return { axes, eye: addScaled(orbit.target, back, orbit.distance) };
}

function createCloudRenderer() {
  const gl = getElement("cloud").getContext("webgl");
  if (!gl) {
    getElement("help").textContent = "WebGL is disabled in this browser, so only the boxes are shown.";
    return () => {};
  }
  const program = gl.createProgram();
  const shaderSources = [
    [gl.VERTEX_SHADER, `
      attribute vec3 point, normal, color;
      uniform mat3 axes; uniform vec3 eye; uniform vec2 focalNdc;
      uniform float pointScale, clipHeight, pointSize;
      varying vec3 vertexColor;
      void main() {
        vec3 pointRoom = point * pointScale, pointCam = (pointRoom - eye) * axes;
        // Back-face culling removes the walls between the camera and the room.
        bool isCulled = pointRoom.z > clipHeight || dot(normal, normalize(pointRoom - eye)) > 0.1;
        gl_Position = isCulled ? vec4(2, 2, 2, 1)
          : vec4(pointCam.xy * focalNdc, pointCam.z - ${2 * NEAR_PLANE_M}, pointCam.z);
        gl_PointSize = clamp(pointSize / pointCam.z, 1.5, 40.0);
        vertexColor = color;
      }`],
    [gl.FRAGMENT_SHADER, `
      varying lowp vec3 vertexColor;
      void main() { gl_FragColor = vec4(vertexColor, 1); }`],
  ];
  for (const [shaderType, source] of shaderSources) {
    const shader = gl.createShader(shaderType);
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
  }
  gl.linkProgram(program);
  gl.useProgram(program);
  gl.enable(gl.DEPTH_TEST);
  const colors = decodeBase64(data.colors);
  for (const [name, values, type] of [
    ["point", decodeBase64(data.points), gl.SHORT],
    ["normal", decodeBase64(data.normals), gl.BYTE],
    ["color", colors, gl.UNSIGNED_BYTE],
  ]) {
    const attributeLocation = gl.getAttribLocation(program, name);
    gl.bindBuffer(gl.ARRAY_BUFFER, gl.createBuffer());
    gl.bufferData(gl.ARRAY_BUFFER, values, gl.STATIC_DRAW);
    gl.enableVertexAttribArray(attributeLocation);
    gl.vertexAttribPointer(attributeLocation, 3, type, true, 0, 0);
  }
  const getUniform = (name) => gl.getUniformLocation(program, name);
  return ({ axes, eye }, focalPx) => {
    const { width, height } = gl.canvas;
    gl.viewport(0, 0, width, height);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    gl.uniformMatrix3fv(getUniform("axes"), false, axes.flat());
    gl.uniform3fv(getUniform("eye"), eye);
    gl.uniform2f(getUniform("focalNdc"), 2 * focalPx / width, -2 * focalPx / height);
    gl.uniform1f(getUniform("pointScale"), pointScale);
    gl.uniform1f(getUniform("clipHeight"), getElement("clip-height").valueAsNumber);
    gl.uniform1f(getUniform("pointSize"), 1.4 * data.voxel * focalPx);
    gl.drawArrays(gl.POINTS, 0, colors.length / 3);
  };
}

function strokeLines(context, lines, color, lineWidth) {
  context.beginPath();
  for (const [start, end] of lines) {
    context.moveTo(...start);
    context.lineTo(...end);
  }
  Object.assign(context, { strokeStyle: formatColor(color), lineWidth, lineCap: "round" });
  context.stroke();
}

function renderAnnotations({ axes, eye }, focalPx) {
  const context = getElement("annotations").getContext("2d"), { width, height } = context.canvas;
  const dpr = devicePixelRatio;
  const projectPoint = ([x, y, z]) => [width / 2 + focalPx * x / z, height / 2 + focalPx * y / z];
  const clipToNearPlane = (start, end) => start[2] >= NEAR_PLANE_M ? start
    : addScaled(start, addScaled(end, start, -1), (NEAR_PLANE_M - start[2]) / (end[2] - start[2]));
  const drawBox = ({ corners, color, label }, lineWidth) => {
    const cornersCam = corners.map((corner) => axes.map((axis) => dot(axis, addScaled(corner, eye, -1))));
    const lines = data.edges.map(([i, j]) => [cornersCam[i], cornersCam[j]])
      .filter(([a, b]) => Math.max(a[2], b[2]) > NEAR_PLANE_M)
      .map(([a, b]) => [projectPoint(clipToNearPlane(a, b)), projectPoint(clipToNearPlane(b, a))]);
    strokeLines(context, lines, color, lineWidth * dpr);
    if (!label || !lines.length) return;
    const [x, y] = lines.flat().reduce((a, b) => (a[1] <= b[1] ? a : b));
    context.font = `${14 * dpr}px system-ui, sans-serif`;
    context.fillStyle = formatColor(color);
    context.fillRect(x, y - 20 * dpr, context.measureText(label).width + 10 * dpr, 20 * dpr);
    context.fillStyle = "#1e2024";
    context.fillText(label, x + 5 * dpr, y - 5 * dpr);
  };
  context.clearRect(0, 0, width, height);
  for (const corners of data.outlines) drawBox({ corners, color: outlineColor }, 1);
  if (!answer) return;
  for (const box of answer.boxes.filter((box) => box.atFirst).reverse()) drawBox(box, 1.5);
  for (const anchor of answer.anchors) drawBox(anchor, 2);
  if (answer.boxes.length) drawBox(answer.boxes[selectedIndex], 4);
}

const renderCloud = createCloudRenderer();
let animationFrameId;
function requestRender() {
  cancelAnimationFrame(animationFrameId);
  animationFrameId = requestAnimationFrame(() => {
    const { clientWidth, clientHeight } = getElement("annotations");
    const [width, height] = [clientWidth, clientHeight].map((size) => Math.round(size * devicePixelRatio));
    for (const canvas of [getElement("cloud"), getElement("annotations")]) {
      if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    }
    const camera = computeCamera(), focalPx = FOCAL_LENGTH_RATIO * Math.min(width, height);
    renderCloud(camera, focalPx);
    renderAnnotations(camera, focalPx);
  });
}

function createElement(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text, dir: "auto" }, properties);
}

function createFrameFigure({ name, lines }, color) {
  const [, width, height, src] = thumbnails.find(([frameName]) => frameName === name);
  const canvas = createElement("canvas", "", { width, height }), context = canvas.getContext("2d");
  const image = Object.assign(new Image(), { src });
  image.onload = () => {
    context.drawImage(image, 0, 0);
    strokeLines(context, lines.map((line) => line.map(([u, v]) => [u * width, v * height])), color, 3);
  };
  const figure = createElement("figure");
  figure.append(canvas, createElement("figcaption", `Frame ${name}`));
  return figure;
}

function setPressedButton(containerId, index) {
  [...getElement(containerId).children].forEach((button, i) => button.setAttribute("aria-pressed", i === index));
}

function setParagraphs(containerId, lines) {
  getElement(containerId).replaceChildren(...lines.map((line) => createElement("p", line)));
}

function showCandidate(index) {
  selectedIndex = index;
  const box = answer.boxes[index];
  setPressedButton("candidates", index);
  if (box?.frames.length) { // orbit to the azimuth of the box's best view
    const [x, y] = addScaled(box.frames[0].eye, computeCentroid(box.corners), -1);
    orbit.yaw = Math.atan2(y, x);
  }
  setParagraphs("box-params", box?.numbers ?? ["None."]);
  getElement("frames").replaceChildren(...(box?.frames ?? []).map((frame) => createFrameFigure(frame, box.color)));
  requestRender();
}

function showAnswer(answerIndex) {
  answer = data.answers[answerIndex];
  setPressedButton("sentences", answerIndex);
  orbit.target = computeCentroid(data.bounds);
  setParagraphs("notes", answer.notes);
  getElement("candidates").replaceChildren(...answer.boxes.map((box, index) => {
    const onclick = () => {
      orbit.target = computeCentroid(box.corners);
      showCandidate(index);
    };
    return createElement("button", `${box.label}: ${box.score.toFixed(2)}`, { onclick });
  }));
  showCandidate(0);
}

const pointerPositions = new Map();
function scaleOrbitDistance(factor) {
  orbit.distance = Math.min(Math.max(orbit.distance * factor, 0.2), 10 * diagonal + 5);
}
function computePinchDistance() {
  const [first, second] = pointerPositions.values();
  return Math.hypot(...addScaled(first, second, -1)) + 1;
}
Object.assign(getElement("annotations"), {
  oncontextmenu: (event) => event.preventDefault(),
  onpointerdown(event) {
    this.setPointerCapture(event.pointerId);
    pointerPositions.set(event.pointerId, [event.clientX, event.clientY]);
  },
  onpointerup: (event) => pointerPositions.delete(event.pointerId),
  onpointercancel: (event) => pointerPositions.delete(event.pointerId),
  onpointermove(event) {
    if (!pointerPositions.has(event.pointerId)) return;
    const position = [event.clientX, event.clientY];
    const [dx, dy] = addScaled(position, pointerPositions.get(event.pointerId), -1);
    const previousPinchDistance = pointerPositions.size > 1 && computePinchDistance();
    pointerPositions.set(event.pointerId, position);
    if (previousPinchDistance) scaleOrbitDistance(previousPinchDistance / computePinchDistance());
    if (previousPinchDistance || event.shiftKey || event.buttons > 1) {
      const [right, down] = computeCamera().axes;
      const focalPx = FOCAL_LENGTH_RATIO * Math.min(this.clientWidth, this.clientHeight);
      const metersPerPixel = orbit.distance / focalPx / pointerPositions.size;
      orbit.target = addScaled(addScaled(orbit.target, right, -dx * metersPerPixel), down, -dy * metersPerPixel);
    } else {
      orbit.yaw -= dx / 200;
      orbit.pitch = Math.min(Math.max(orbit.pitch + dy / 200, -1.55), 1.55);
    }
    requestRender();
  },
  onwheel(event) {
    event.preventDefault();
    scaleOrbitDistance(Math.exp(event.deltaY / 800));
    requestRender();
  },
});
onresize = requestRender;

const clipSlider = getElement("clip-height");
Object.assign(clipSlider, { min: 0, max: Math.max(maxCorner[2], initialClipHeight) + 0.5, oninput: requestRender });
clipSlider.value = initialClipHeight;
clipSlider.parentElement.hidden = !data.colors;
document.title = `${data.capture} - egoground`;
getElement("capture").textContent = data.capture;
for (const [index, { text }] of data.answers.entries()) {
  getElement("sentences").append(createElement("button", text, { onclick: () => showAnswer(index) }));
}
if (answer) showAnswer(0);
requestRender();
