import { useState } from "preact/hooks";
import type { ApiError } from "../api/client";
import { getToken, setToken } from "../api/token";
import { useSubmit } from "../lib/live";
import { Field } from "../ui/fields";
import { Dialog } from "../ui/layout";
import { Problem } from "../ui/states";

function explain({ status, message }: ApiError): string | undefined {
  if (status === 403) return "The console is for operators only, and you are not one.";
  if (status === 401) return getToken() ? "The server did not accept that token." : undefined;
  return message;
}

export function SignIn({ refusal, connect }: { refusal: ApiError; connect: () => Promise<void> }) {
  const [text, setText] = useState("");
  const { isBusy, submit } = useSubmit();
  const needsToken = refusal.status === 401 || refusal.status === 403;

  function onSubmit(event: Event) {
    event.preventDefault();
    if (text.trim()) setToken(text.trim());
    submit(connect);
  }

  return (
    <Dialog title="agentkit console">
      <form class="stack" onSubmit={onSubmit}>
        {needsToken && (
          <Field
            label="Access token"
            hint="Open the link that the server printed when it started, or ask whoever runs it."
          >
            {(control) => (
              <input
                {...control}
                type="password"
                autocomplete="current-password"
                value={text}
                onInput={(event) => setText(event.currentTarget.value)}
              />
            )}
          </Field>
        )}
        <Problem message={explain(refusal)} />
        <button type="submit" class="primary" aria-busy={isBusy}>
          {needsToken ? "Sign in" : "Try again"}
        </button>
      </form>
    </Dialog>
  );
}
