// Prints the subject that Clerk's SDK returns for each token, or null if it rejects the token.
import { verifyMachineAuthToken } from "@clerk/backend/internal";

const { tokens, ...options } = JSON.parse(process.argv[2]);
const subjects = {};
for (const [name, token] of Object.entries(tokens)) {
  const result = await verifyMachineAuthToken(token, options).catch(() => ({}));
  subjects[name] = result.data && result.tokenType === "oauth_token" ? result.data.subject : null;
}
console.log(JSON.stringify(subjects));
