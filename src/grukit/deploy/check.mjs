// Runs a compiled model once: the frames come from the file `input`, and the results go to the file `output`.
import { openSync, readFileSync, writeFileSync } from "node:fs";
import { info, load } from "./model.mjs";

const stream = await load();
const output = openSync("output", "w");
const { buffer } = new Uint8Array(readFileSync("input"));
const integers = new Int32Array(buffer);
const isInteger = info.inputs.flatMap((port) => Array(port.size).fill(port.integer));
const frames = new Float32Array(buffer).map((x, i) => (isInteger[i % info.inputSize] ? integers[i] : x));
writeFileSync(output, stream.run(frames));
