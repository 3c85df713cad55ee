// The official TypeScript client: authorization after a 401, a tool call, then step-up for a second scope.
import { Client, StreamableHTTPClientTransport, UnauthorizedError } from "@modelcontextprotocol/client";

const { url } = JSON.parse(process.argv[2]);
const redirectUrl = "http://127.0.0.1:9/callback";
const storage = {};
const requestedScopes = [];

async function followRedirects(requestUrl) {
  const cookies = new Map();
  while (!requestUrl.href.startsWith(redirectUrl)) {
    const response = await fetch(requestUrl, { redirect: "manual", headers: { cookie: [...cookies.values()].join("; ") } });
    for (const cookie of response.headers.getSetCookie()) cookies.set(cookie.split("=")[0], cookie.split(";")[0]);
    if (!response.headers.has("location")) throw new Error(await response.text());
    requestUrl = new URL(response.headers.get("location"), requestUrl);
  }
  return requestUrl.searchParams;
}

const authProvider = {
  redirectUrl,
  clientMetadata: { redirect_uris: [redirectUrl], token_endpoint_auth_method: "none", application_type: "native" },
  async redirectToAuthorization(requestUrl) {
    requestedScopes.push(requestUrl.searchParams.get("scope"));
    storage.callback = await followRedirects(requestUrl);
  },
};
for (const name of ["clientInformation", "tokens", "codeVerifier", "discoveryState"]) {
  authProvider[name] = () => storage[name];
  authProvider[`save${name[0].toUpperCase()}${name.slice(1)}`] = (value) => { storage[name] = value; };
}

async function callTool(name, args) {
  for (let attempt = 0; ; attempt++) {
    const transport = new StreamableHTTPClientTransport(new URL(url), { authProvider });
    const client = new Client({ name: "tests", version: "1" });
    try {
      await client.connect(transport);
      return (await client.callTool({ name, arguments: args })).structuredContent;
    } catch (error) {
      if (!(error instanceof UnauthorizedError) || attempt > 0) throw error;
      await transport.finishAuth(storage.callback);
    } finally {
      await client.close();
    }
  }
}

console.log(JSON.stringify({ listResult: await callTool("list_notes", {}), addResult: await callTool("add_note", { text: "hi" }), requestedScopes }));
