// A page on another origin reads the 401, follows it to the metadata, and calls a tool.
import { withPage } from "./browser.mjs";

const { chromium, page: pageUrl, url } = JSON.parse(process.argv[2]);
await withPage(chromium, async (page) => {
  await page.goto(pageUrl);
  return page.evaluate(async (url) => {
    const body = JSON.stringify({ jsonrpc: "2.0", id: 1, method: "tools/call", params: { name: "greet" } });
    const post = (headers) => fetch(url, { method: "POST", body, headers: { "content-type": "application/json", ...headers } });
    try {
      const challenge = (await post({})).headers.get("www-authenticate");
      const metadata = await (await fetch(challenge.match(/resource_metadata="(.*?)"/)[1])).json();
      const reply = await (await post({ authorization: "Bearer ada" })).json();
      return [metadata.authorization_servers[0], reply.result.content[0].text];
    } catch (error) {
      return error.name;
    }
  }, url);
});
