// Builds the files that the Python packages ship. With --check, it fails if any is out of date.
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { resolve } from "node:path";
import { build } from "esbuild";

const CONSOLE = "../plugins/agentkit_http/_console/static";
const TRACE_PAGE = "../agentkit/_cli";

function readJson(path) {
  return JSON.parse(readFileSync(path, "utf8"));
}

function licenceOf(name) {
  const { version, license, author } = readJson(`node_modules/${name}/package.json`);
  const file = `node_modules/${name}/LICENSE`;
  if (existsSync(file)) return `${name} ${version}\n\n${readFileSync(file, "utf8").trim()}\n`;
  if (license !== "MIT") throw new Error(`${name} has no licence file. Add its licence here.`);
  const terms = readFileSync("../LICENSE", "utf8").replace(/^[\s\S]*?(?=Permission)/, "");
  return `${name} ${version}\n\nMIT License\n\nCopyright (c) ${author}\n\n${terms.trim()}\n`;
}

async function bundle(entry, out, banner) {
  const { outputFiles } = await build({
    entryPoints: [
      { in: `src/${entry}.tsx`, out: "bundle" },
      { in: `src/styles/${entry}.css`, out: "bundle" },
    ],
    outdir: ".",
    bundle: true,
    minify: true,
    write: false,
    target: ["chrome123", "firefox121", "safari17.5"],
    banner: { js: `/*! Built from frontend/ in agentkit's repository. ${banner} */` },
  });
  return outputFiles.map((file) => [`${out}.${file.path.split(".").at(-1)}`, file.text]);
}

const libraries = Object.keys(readJson("package.json").dependencies);
const files = [
  ...(await bundle("console", `${CONSOLE}/console`, "See licences.txt for its libraries.")),
  ...(await bundle("trace-page", `${TRACE_PAGE}/page`, `It includes ${licenceOf("preact")}`)),
  [`${CONSOLE}/licences.txt`, libraries.map(licenceOf).join("\n---\n\n")],
];

for (const [path, text] of files) {
  if (!process.argv.includes("--check")) {
    writeFileSync(path, text);
  } else if (!existsSync(path) || readFileSync(path, "utf8") !== text) {
    console.error(`${resolve(path)} is out of date. Run \`nox -s frontend -- build\`.`);
    process.exitCode = 1;
  }
}
