// Usage: node greedy.js FOLDER ROWS_JSON COUNT. Prints the new tokens of each left-padded row.
import { AutoModelForCausalLM, Tensor, env } from "@huggingface/transformers";

const [folder, rowsJson, count] = process.argv.slice(2);
env.allowRemoteModels = false;
const model = await AutoModelForCausalLM.from_pretrained(folder);
const rows = JSON.parse(rowsJson);
const width = Math.max(...rows.map((row) => row.length));
const padded = (lists) =>
  new Tensor("int64", lists.flatMap((list) => [...Array(width - list.length).fill(0), ...list]).map(BigInt), [lists.length, width]);
const out = await model.generate({
  input_ids: padded(rows),
  attention_mask: padded(rows.map((row) => row.map(() => 1))),
  max_new_tokens: Number(count),
  do_sample: false,
});
console.log(JSON.stringify(out.tolist().map((row) => row.slice(width).map(Number))));
