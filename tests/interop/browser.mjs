import { chromium } from "playwright-core";

// Runs `callback` on a page in headless Chromium, and prints what it returns.
export async function withPage(executablePath, callback) {
  const browser = await chromium.launch({ executablePath, args: ["--disable-quic"] });
  try {
    console.log(JSON.stringify(await callback(await browser.newPage({ viewport: { width: 720, height: 640 } }))));
  } finally {
    await browser.close();
  }
}
