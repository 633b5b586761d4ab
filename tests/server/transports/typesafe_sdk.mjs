// Asks through TypeSafe's SDK, which takes its address and key from the environment.
import { readFileSync } from "node:fs";
import { choice, image, noul, score, TypeSafeClient } from "@typesafe-ai/sdk";

const client = new TypeSafeClient();
const questions = {
  team: choice("Which team?", { billing: "Charges", other: null }),
  refund: noul("Refund?"),
  anger: score("How upset?", ["Calm", "Furious"]),
};
const [text, file] = process.argv.slice(2);
const replies = [];
for (const state of [text, { photo: image(readFileSync(file)) }]) {
  replies.push(await client.systemOne({ state, questions }));
}
console.log(JSON.stringify([replies, await client.models.list()]));
