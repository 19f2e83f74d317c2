// The model's description comes above this line, as MODEL. A size is a number, or a list of terms
// [factor, ...atoms], and an atom is a name or [function, left, right].

const ALIGNMENT = 64;
const PAGE = 65536;
const MOST_BYTES = 2 ** 31 - 1;
const FUNCTIONS = { min: Math.min, max: Math.max, "//": (a, b) => (b === 0 ? 0 : Math.floor(a / b)) };

/** Without an argument, it finds the .wasm file beside this one. */
export async function load(source = new URL(MODEL.file, import.meta.url)) {
  const compiled = source instanceof WebAssembly.Module ? source : await WebAssembly.compile(await bytesOf(source));
  const { exports } = await WebAssembly.instantiate(compiled);
  if (!WebAssembly.Module.customSections(compiled, MODEL.stamp).length) {
    throw new Error("this .wasm file was not exported with this module; export the two again, and keep them together");
  }
  return new Model(exports);
}

async function bytesOf(source) {
  if (ArrayBuffer.isView(source) || source instanceof ArrayBuffer) return source;
  const name = String(source);
  // Node's fetch reads no files. The name is in a variable so that bundlers leave the import alone.
  if (globalThis.process?.versions?.node && !/^(https?|data|blob):/.test(name)) {
    const files = "node:fs/promises";
    const { readFile } = await import(/* webpackIgnore: true */ /* @vite-ignore */ files);
    return readFile(name.startsWith("file:") ? new URL(name) : name);
  }
  const response = await fetch(source);
  if (!response.ok) throw new Error(`cannot fetch ${name}: status ${response.status}`);
  return response.arrayBuffer();
}

function evaluate(size, sizes) {
  if (typeof size === "number") return size;
  const atom = (x) => (typeof x === "string" ? sizes.get(x) : FUNCTIONS[x[0]](evaluate(x[1], sizes), evaluate(x[2], sizes)));
  return size.reduce((sum, [factor, ...atoms]) => sum + atoms.reduce((product, x) => product * atom(x), factor), 0);
}

function count(tensor, sizes) {
  return tensor.shape.reduce((product, size) => product * evaluate(size, sizes), 1);
}

function listed(names) {
  return names.map((name) => JSON.stringify(name)).join(", ") || "none";
}

function checkInputs(inputs, tensors) {
  const names = () => listed(tensors.map((tensor) => tensor.name));
  if (typeof inputs !== "object" || inputs === null) throw new TypeError(`pass an object of typed arrays: ${names()}`);
  for (const { name, array } of tensors) {
    if (!Object.hasOwn(inputs, name)) throw new TypeError(`missing input ${listed([name])}; pass ${names()}`);
    if (inputs[name]?.[Symbol.toStringTag] !== array) throw new TypeError(`input ${listed([name])} must be a ${array}`);
  }
  if (Object.keys(inputs).length > tensors.length) {
    const unknown = Object.keys(inputs).filter((name) => !tensors.some((tensor) => tensor.name === name));
    throw new TypeError(`there is no input ${listed(unknown)} here; pass ${names()}`);
  }
}

/** The given sizes, and each other one that is all that is unknown about some input's length. */
function bindSizes(arrays, given) {
  const sizes = new Map(Object.entries(given));
  for (const [name, size] of sizes) {
    if (!MODEL.symbols.includes(name)) throw new RangeError(`there is no size ${listed([name])}; the model has ${listed(MODEL.symbols)}`);
    if (!Number.isInteger(size) || size < 0 || size > MOST_BYTES) throw new RangeError(`the size ${name} cannot be ${size}`);
  }
  for (const _ of MODEL.symbols) {
    MODEL.inputs.forEach((tensor, slot) => {
      const unknown = tensor.symbols.filter((name) => !sizes.has(name));
      if (!arrays[slot] || unknown.length !== 1 || !tensor.factors.includes(unknown[0])) return;
      const rest = count(tensor, new Map(sizes).set(unknown[0], 1));
      if (rest > 0) sizes.set(unknown[0], Math.floor(arrays[slot].length / rest));
    });
  }
  const missing = MODEL.symbols.filter((name) => !sizes.has(name));
  if (missing.length) {
    throw new RangeError(`the inputs' lengths do not give ${listed(missing)}; pass a second argument, as in { ${missing[0]}: 1 }`);
  }
  return sizes;
}

class Model {
  #exports;
  #layout = null;

  constructor(exports) {
    this.#exports = exports;
  }

  run(inputs, sizes = {}) {
    checkInputs(inputs, MODEL.inputs);
    const outputs = this.#call(MODEL.inputs.map(({ name }) => inputs[name]), sizes);
    return named(outputs, [...outputs.keys()]);
  }

  stream() {
    if (!MODEL.streams) throw new Error("this model carries no state; export it with --carry or --stream");
    const { along, end, delay = 0, flush_steps: flushSteps } = MODEL.pacing ?? {};
    const [timed, axes, counts] = ["inputs", "outputs", "counts"].map((field) => new Map(MODEL.pacing?.[field]));
    const fed = MODEL.inputs.filter((tensor) => tensor.source === null && tensor.name !== end);
    const slotOf = (name) => MODEL.outputs.findIndex((tensor) => tensor.name === name);
    const hidden = [...MODEL.inputs.map(({ source }) => source), ...[...counts.values()].map(slotOf)];
    const shown = [...MODEL.outputs.keys()].filter((slot) => !hidden.includes(slot));
    let kept = []; // by input slot: the state, and the latest inputs that have no time axis. An absent one is zero
    let latest = new Map(MODEL.symbols.map((name) => [name, 1])); // the sizes of the last call
    const step = (arrays, sizes) => {
      const outputs = this.#call(arrays, sizes);
      latest = this.#layout.sizes;
      kept = MODEL.inputs.map(({ name, source }, slot) => (source !== null ? outputs[source] : timed.has(name) ? undefined : arrays[slot]));
      for (const [name, count] of counts) {
        const slot = slotOf(name);
        const shape = MODEL.outputs[slot].shape.map((size) => evaluate(size, latest));
        outputs[slot] = firstAlong(outputs[slot], shape, axes.get(name), Number(outputs[slotOf(count)][0]));
      }
      return named(outputs, shown);
    };
    const reset = () => {
      kept = [];
    };
    return {
      delay,
      reset,
      run: (inputs, sizes = {}) => {
        checkInputs(inputs, fed);
        return step(MODEL.inputs.map((x, slot) => (fed.includes(x) ? inputs[x.name] : kept[slot])), sizes);
      },
      flush: () => {
        const sizes = Object.fromEntries([...latest].map(([name, size]) => [name, name === along ? flushSteps : size]));
        const arrays = MODEL.inputs.map(({ name }, slot) => (name === end ? Uint8Array.of(1) : kept[slot]));
        const outputs = end || latest.has(along) ? step(arrays, sizes) : {};
        reset();
        return outputs;
      },
    };
  }

  #call(arrays, given) {
    const key = MODEL.symbols.length ? JSON.stringify([given, arrays.map((array) => array?.length)]) : Object.keys(given).join();
    if (this.#layout?.key !== key) this.#layOut(key, bindSizes(arrays, given));
    const { sizes, inputs, outputs, args } = this.#layout;
    inputs.forEach((view, slot) => {
      if (!arrays[slot]) return new Uint8Array(view.buffer, view.byteOffset, view.byteLength).fill(0);
      if (arrays[slot].length !== view.length) {
        const { name, type } = MODEL.inputs[slot];
        const where = [...sizes].map(([symbol, size]) => `, ${symbol} = ${size}`).join("");
        throw new RangeError(`input ${listed([name])} has ${arrays[slot].length} elements, but needs ${view.length}: ${type}${where}`);
      }
      view.set(arrays[slot]);
      // The code relies on a bool's byte being 0 or 1.
      if (MODEL.inputs[slot].isBool) view.forEach((value, index) => (view[index] = value && 1));
    });
    const status = this.#exports[MODEL.run](...args);
    if (status !== 0) throw Object.assign(new Error(MODEL.errors[status]), { status });
    for (const slot of MODEL.updated) arrays[slot].set(inputs[slot]);
    return outputs.map((view, slot) => {
      const shape = outputs[MODEL.outputs[slot].shapeIn];
      return shape ? view.slice(0, Number(shape.reduce((a, b) => a * b, 1n))) : view.slice();
    });
  }

  /** Gives each array and the workspace a place. The module itself allocates nothing. */
  #layOut(key, sizes) {
    const { memory, __heap_base: heap } = this.#exports;
    const dimensions = MODEL.symbols.map((name) => BigInt(sizes.get(name)));
    const workspace = this.#exports[MODEL.workspaceSize](...dimensions);
    const text = [...sizes].map(([name, size]) => `${name} = ${size}`).join(", ");
    if (workspace < 0) throw new RangeError(`the model does not take ${text}${MODEL.conditions}`);
    const tensors = [...MODEL.inputs, ...MODEL.outputs];
    let end = heap.value;
    const places = [...tensors.map((x) => count(x, sizes) * globalThis[x.array].BYTES_PER_ELEMENT), workspace].map((bytes) => {
      const start = Math.ceil(end / ALIGNMENT) * ALIGNMENT;
      end = start + bytes;
      return start;
    });
    if (end > MOST_BYTES) throw new RangeError(`the model needs over 2 GiB at ${text}; pass the inputs in smaller pieces`);
    if (end > memory.buffer.byteLength) memory.grow(Math.ceil((end - memory.buffer.byteLength) / PAGE));
    const views = tensors.map((x, slot) => new globalThis[x.array](memory.buffer, places[slot], count(x, sizes)));
    const inputs = views.splice(0, MODEL.inputs.length);
    this.#layout = { key, sizes, inputs, outputs: views, args: [...dimensions, ...places] };
  }
}

/** The first `count` entries along an axis, moved together in place. */
function firstAlong(array, shape, axis, count) {
  const inner = shape.slice(axis + 1).reduce((a, b) => a * b, 1);
  const runs = shape.slice(0, axis).reduce((a, b) => a * b, 1);
  const [room, length] = [shape[axis] * inner, count * inner];
  for (let run = 1; run < runs; run++) array.copyWithin(run * length, run * room, run * room + length);
  return array.slice(0, runs * length);
}

function named(outputs, slots) {
  return Object.fromEntries(slots.map((slot) => [MODEL.outputs[slot].name, outputs[slot]]));
}
