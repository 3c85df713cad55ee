// oidc-provider on loopback. Every authorization request authenticates as ada and is granted the requested scopes.
import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:http";
import Provider from "oidc-provider";

const { format } = JSON.parse(process.argv[2]);
const server = createServer().listen(0, "127.0.0.1");
await new Promise((resolve) => server.on("listening", resolve));
const url = `http://127.0.0.1:${server.address().port}`;

const provider = new Provider(url, {
  jwks: { keys: [generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" })] },
  clients: [{ client_id: "api", client_secret: "api-secret", grant_types: [], response_types: [], redirect_uris: [] }],
  cookies: { keys: ["for tests"] },
  scopes: ["openid", "offline_access", "notes:read", "notes:write"],
  findAccount: (ctx, accountId) => ({ accountId, claims: () => ({ sub: accountId }) }),
  // A client registers with the first scope only, and must be allowed to request more.
  extraClientMetadata: { properties: ["any_scope"], validator: (ctx, key, value, client) => { delete client.scope; } },
  features: {
    devInteractions: { enabled: false },
    registration: { enabled: true },
    introspection: { enabled: true, allowedPolicy: () => true },
    revocation: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (ctx, audience) => ({ audience, scope: "notes:read notes:write", accessTokenFormat: format }),
    },
  },
});

const handleRequest = provider.callback();
server.on("request", async (request, response) => {
  if (!request.url.startsWith("/interaction/")) return handleRequest(request, response);
  const { params } = await provider.interactionDetails(request, response);
  const grant = new provider.Grant({ accountId: "ada", clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  grant.addResourceScope(params.resource, params.scope);
  const result = { login: { accountId: "ada" }, consent: { grantId: await grant.save() } };
  await provider.interactionFinished(request, response, result);
});
provider.on("server_error", (ctx, error) => console.error(error));
console.log(`listening ${url}`);
