// Times one frame of Silero in alternating rounds, and prints each side's best seconds. shipping.py runs it.
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";
import { load } from "./vad.mjs";

const CALLS = 50;
const LEAST_ROUNDS = 40; // V8 takes some of them to optimise each side

const task = JSON.parse(process.argv[2]);
const inputs = { input: Float32Array.from(task.input), state: Float32Array.from(task.state) };
const feeds = {
  input: new ort.Tensor(inputs.input, [1, 576]),
  state: new ort.Tensor(inputs.state, [2, 1, 128]),
  sr: new ort.Tensor(BigInt64Array.of(16000n), []),
};
ort.env.wasm.numThreads = 1;
const [model, session] = [await load(), await ort.InferenceSession.create(readFileSync(task.model))];
const contenders = {
  lstmc: async () => model.run(inputs).output[0],
  "onnxruntime-web": async () => (await session.run(feeds)).output.data[0],
};

const best = {};
for (let round = 0, end = performance.now() + 1000 * task.seconds; round < LEAST_ROUNDS || performance.now() < end; round++) {
  for (const [name, call] of Object.entries(contenders)) {
    if (!(Math.abs((await call()) - task.expected) < 1e-4)) throw new Error(`${name} gives a wrong result`);
    const began = performance.now();
    for (let count = 0; count < CALLS; count++) await call();
    best[name] = Math.min(best[name] ?? Infinity, (performance.now() - began) / 1000 / CALLS);
  }
}
console.log(JSON.stringify(best));
