// Fills in and submits the development issuer's login page.
import { withPage } from "./browser.mjs";

const { url, chromium, screenshot } = JSON.parse(process.argv[2]);
await withPage(chromium, async (page) => {
  await page.goto(url);
  const report = { client: await page.textContent("strong"), injected: await page.locator("img, script").count() };
  await page.getByLabel("grace").check();
  await page.getByLabel("notes:write").check();
  await page.screenshot({ path: screenshot });
  await page.getByRole("button", { name: "Allow" }).click();
  await page.waitForURL(/callback/);
  return report;
});
