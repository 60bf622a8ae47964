// Runs the AWS SDK for JavaScript with its default configuration. Usage: with_aws_sdk.cjs STEP BUCKET
const { randomBytes } = require("node:crypto");
const { Readable } = require("node:stream");

const [step, Bucket] = process.argv.slice(2);

async function transferObjects() {
  const { S3, GetObjectCommand, PutObjectCommand } = require("@aws-sdk/client-s3");
  const { getSignedUrl } = require("@aws-sdk/s3-request-presigner");
  const [s3, data] = [new S3(), randomBytes(1 << 20)];
  const matches = [];
  for (const [name, Body] of [["buffer", data], ["stream", Readable.from([data])]]) {
    const Key = `node/${name} (ü)`;
    await s3.putObject({ Bucket, Key, Body, ContentLength: data.length });
    const object = await s3.getObject({ Bucket, Key });
    matches.push(data.equals(await object.Body.transformToByteArray()));
  }
  const Key = "node/presigned";
  const presigner = new S3({ requestChecksumCalculation: "WHEN_REQUIRED" });
  const upload = new PutObjectCommand({ Bucket, Key, Metadata: { note: "a b" } });
  await fetch(await getSignedUrl(presigner, upload), { method: "PUT", body: "hi" });
  const download = await fetch(await getSignedUrl(s3, new GetObjectCommand({ Bucket, Key })));
  const copy = await s3.copyObject({ Bucket, Key, CopySource: "theirs/a" }).catch((error) => error);
  return [matches, await download.text(), download.headers.get("x-amz-meta-note"), copy.name];
}

async function callServices() {
  const { STS } = require("@aws-sdk/client-sts");
  const { BedrockRuntime } = require("@aws-sdk/client-bedrock-runtime");
  const { Credentials } = await new STS().assumeRole({
    RoleArn: "arn:aws:iam::111122223333:role/app",
    RoleSessionName: "inside",
  });
  const credentials = {
    accessKeyId: Credentials.AccessKeyId,
    secretAccessKey: Credentials.SecretAccessKey,
    sessionToken: Credentials.SessionToken,
  };
  const { stream } = await new BedrockRuntime({ credentials }).converseStream({
    modelId: "us.model-v1:0",
    messages: [{ role: "user", content: [{ text: "hi" }] }],
  });
  const texts = [];
  for await (const event of stream) {
    texts.push(event.contentBlockDelta.delta.text);
  }
  return texts;
}

({ transferObjects, callServices })[step]().then((result) => console.log(JSON.stringify(result)));
