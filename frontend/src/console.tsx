import { render } from "preact";
import { shareTokenWithOtherTabs, takeTokenFromAddress } from "./api/token";
import { App } from "./shell/App";
import { applyTheme, storedTheme } from "./shell/theme";

takeTokenFromAddress();
// A link that is pasted into an open console changes only the fragment.
addEventListener("hashchange", () => takeTokenFromAddress() && location.reload());
applyTheme(storedTheme());
shareTokenWithOtherTabs().then(() => render(<App />, document.getElementById("app") as Element));
