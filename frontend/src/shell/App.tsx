import { useEffect, useState } from "preact/hooks";
import { ApiError, credentials, get, messageOf } from "../api/client";
import type { Session } from "../api/types";
import { setServerTime } from "../lib/format";
import { refreshAll } from "../lib/live";
import { Loading } from "../ui/states";
import { Shell } from "./Shell";
import { SignIn } from "./SignIn";

export function App() {
  const [session, setSession] = useState<Session>();
  const [refusal, setRefusal] = useState<ApiError>();

  async function connect(): Promise<void> {
    try {
      const opened = await get<Session>("console/api/session");
      setServerTime(opened.now);
      setSession(opened);
      setRefusal(undefined);
      refreshAll();
    } catch (error) {
      setRefusal(error instanceof ApiError ? error : new ApiError(0, messageOf(error)));
    }
  }

  useEffect(() => {
    const onRefused = () => setRefusal((old) => old ?? new ApiError(401, ""));
    credentials.addEventListener("refused", onRefused);
    connect();
    return () => credentials.removeEventListener("refused", onRefused);
  }, []);

  // The shell stays mounted behind the sign-in form, so that what was typed into it is kept.
  return (
    <>
      {refusal && <SignIn refusal={refusal} connect={connect} />}
      {!refusal && !session && <Loading />}
      {session && <Shell key={session.id_prefix} session={session} />}
    </>
  );
}
