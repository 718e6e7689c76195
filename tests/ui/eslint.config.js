// Paths are from the top of the repository, where `run` calls ESLint.

import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  { rules: { eqeqeq: ["error", "smart"], "prefer-const": "error", "no-var": "error" } },
  { files: ["ui/*.js"], languageOptions: { globals: globals.browser } },
  { files: ["tests/ui/*.js"], languageOptions: { globals: { ...globals.node, ...globals.browser } } },
];
