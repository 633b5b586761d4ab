// Asks one question and prints its records, using nothing of s1serve but its .proto file.

import { randomUUID } from "node:crypto";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const PROTO = fileURLToPath(new URL("../../protos/s1/v1/decision.proto", import.meta.url));
const TIMEOUT_MS = 60_000;
const TREE = 'button "Confirm address"\nbutton "Go back"';
const QUESTION = {
  id: "next",
  goal: "Accept this delivery address",
  options: [
    { id: "confirm", label: "Confirm address" },
    { id: "back", label: "Go back" },
  ],
};

/** @type {(token: string | undefined) => grpc.Metadata} */
function metadataFor(token) {
  const metadata = new grpc.Metadata();
  if (!token) return metadata;
  // gRPC's own complaint would quote the token.
  if (/[^!-~]/.test(token)) throw new Error("S1_TOKEN must be printable ASCII, with no blanks");
  metadata.set("authorization", `Bearer ${token}`);
  return metadata;
}

/** @type {(stream: grpc.ClientReadableStream<any>) => Promise<void>} */
function untilSubscribed(stream) {
  return new Promise((resolve, reject) => {
    // A refused call sends initial metadata too, but without this key, and then its error.
    stream.on("metadata", (metadata) => metadata.get("s1-subscribed").length && resolve());
    // This listener stays: Node throws an error that has none, and cancelling causes one.
    stream.on("error", reject);
  });
}

/** @type {(probabilities: Record<string, number>) => string} */
function odds(probabilities) {
  return QUESTION.options.map(({ id }) => `${id} ${probabilities[id].toFixed(4)}`).join(", ");
}

/** @type {(stream: grpc.ClientReadableStream<any>, requestId: string) => Promise<void>} */
async function printRecords(stream, requestId) {
  for await (const { records } of stream) {
    for (const { requestId: owner, layer, logitLens, decision, gap } of records) {
      if (gap) {
        console.log(`gap: ${gap.missed} missed (${gap.reasons.join(", ")})`);
        // A missed decision never comes. The subscription's prefix makes it this request's.
        if (gap.missedByKind.decision) return;
      } else if (owner === requestId && logitLens) {
        console.log(`layer ${layer}: ${odds(logitLens.probabilities)}`);
      } else if (owner === requestId && decision) {
        console.log(`decision: ${decision.answers[0].choice}`);
        return; // It is a request's last record.
      }
    }
  }
  throw new Error("the stream ended before the decision came");
}

/** @type {(address: string) => Promise<void>} */
async function main(address) {
  const metadata = metadataFor(process.env.S1_TOKEN);
  const definition = protoLoader.loadSync(PROTO, { defaults: true, enums: String, longs: Number });
  const { DecisionService } = grpc.loadPackageDefinition(definition).s1.v1;
  const client = new DecisionService(address, grpc.credentials.createInsecure());
  const predict = promisify(client.predict).bind(client);
  const options = { deadline: Date.now() + TIMEOUT_MS };

  const requestId = randomUUID();
  const kinds = ["RECORD_KIND_LOGIT_LENS", "RECORD_KIND_DECISION"];
  const stream = client.streamRecords({ kinds, requestIdPrefix: requestId }, metadata, options);
  try {
    await untilSubscribed(stream);
    const request = { requestId, text: TREE, questions: [QUESTION] };
    const [answer] = (await predict(request, metadata, options)).answers;
    console.log(`answer: ${answer.choice} (${odds(answer.probabilities)})`);
    console.log(`confidence: ${answer.confidence.toFixed(4)}`);
    await printRecords(stream, requestId);
  } finally {
    stream.cancel();
    client.close();
  }
}

const address = process.argv[2] ?? "127.0.0.1:50051";
main(address).catch((error) => {
  console.error(`${address}: ${error.message.replace(/\s+/g, " ").trim()}`);
  process.exitCode = 1;
});
