import { useMemo, useRef, useState } from "preact/hooks";
import { ApiError, newId, post, runPath } from "../api/client";
import { isObject, tryParseJson } from "../api/json";
import type { AcceptedRun, AgentSummary, RunSummary } from "../api/types";
import { refreshAll, useSubmit } from "../lib/live";
import { TextField } from "../ui/fields";
import { Icon } from "../ui/Icon";
import { Problem } from "../ui/states";

const MAX_FILE_BYTES = 10 * 2 ** 20;

interface Props {
  agent: AgentSummary;
  sessionId: string | null;
  /** The turn that must end before another can begin. */
  openRun?: RunSummary;
  onSent: (run: AcceptedRun) => void;
}

async function toAttachment(file: File) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`${file.name} is larger than 10 MiB.`);
  const url = await new Promise<string>((done, fail) => {
    const reader = new FileReader();
    reader.onload = () => done(String(reader.result));
    reader.onerror = () => fail(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
  const data = url.slice(url.lastIndexOf(",") + 1);
  return {
    name: file.name,
    media_type: file.type || "application/octet-stream",
    data: file.size ? data : "",
  };
}

export function Composer({ agent, sessionId, openRun, onSent }: Props) {
  const [text, setText] = useState("");
  const [files, setFiles] = useState<File[]>([]);
  const [dataText, setDataText] = useState<string | null>(null);
  const { isBusy, error, submit } = useSubmit();
  const [box, picker] = [useRef<HTMLTextAreaElement>(null), useRef<HTMLInputElement>(null)];
  // The same message keeps its id, so sending it again after a lost reply starts one run.
  const runId = useMemo(newId, [text, files, dataText, agent.name, sessionId]);
  const data = dataText?.trim() ? tryParseJson(dataText) : {};
  const canSend = !openRun && isObject(data) && !!(text.trim() || files.length || dataText?.trim());

  async function send() {
    const attachments = await Promise.all(files.map(toAttachment));
    const message = { agent: agent.name, prompt: text, data, files: attachments };
    try {
      onSent(await post("v1/runs", { ...message, session_id: sessionId, run_id: runId }));
    } catch (caught) {
      if (!(caught instanceof ApiError && caught.status === 413)) throw caught;
      throw new Error(`The message and its files are too large for this server. ${caught.message}`);
    }
    setText((now) => (now === text ? "" : now));
    setFiles((now) => now.filter((file) => !files.includes(file)));
    setDataText(null);
  }

  function onSubmit(event: Event) {
    event.preventDefault();
    if (canSend) submit(send);
  }

  function onPick({ currentTarget: input }: { currentTarget: HTMLInputElement }) {
    setFiles([...files, ...(input.files ?? [])]);
    input.value = "";
  }

  function suggest(example: string) {
    setText(example);
    box.current?.focus();
  }

  return (
    <form class="composer" onSubmit={onSubmit}>
      {!sessionId && !text && (
        <div class="actions">
          {agent.examples.map((example) => (
            <button
              key={example}
              type="button"
              class="small suggestion"
              onClick={() => suggest(example)}
            >
              {example}
            </button>
          ))}
        </div>
      )}
      <Problem message={error} />
      {dataText !== null && (
        <TextField
          label="Data"
          isCode
          placeholder={'{"order": "A7"}'}
          error={isObject(data) ? undefined : "This must be a JSON object."}
          value={dataText}
          onChange={setDataText}
        />
      )}
      <div class="composer-box">
        <textarea
          ref={box}
          rows={1}
          aria-label="Message"
          placeholder={`Message ${agent.name}`}
          value={text}
          onInput={(event) => setText(event.currentTarget.value)}
          onKeyDown={(event) => {
            if (event.key === "Enter" && !event.shiftKey && !event.isComposing) onSubmit(event);
          }}
        />
        <div class="actions">
          <input ref={picker} type="file" multiple hidden onChange={onPick} />
          <button type="button" class="quiet small" onClick={() => picker.current?.click()}>
            <Icon name="file" />
            Attach
          </button>
          <button
            type="button"
            class="quiet small"
            aria-pressed={dataText !== null}
            onClick={() => setDataText(dataText === null ? "" : null)}
          >
            <Icon name="tool" />
            Data
          </button>
          {files.map((file) => (
            <button
              key={file}
              type="button"
              class="small"
              aria-label={`Remove ${file.name}`}
              onClick={() => setFiles(files.filter((other) => other !== file))}
            >
              <span class="clip">{file.name}</span>
              <Icon name="close" />
            </button>
          ))}
          {openRun ? (
            <button
              key="stop"
              type="button"
              class="push"
              onClick={() =>
                submit(() => post(`${runPath(openRun.run_id)}/cancel`).then(refreshAll))
              }
            >
              Stop
            </button>
          ) : (
            <button
              key="send"
              type="submit"
              class="primary push"
              disabled={!canSend}
              aria-busy={isBusy}
            >
              <Icon name="send" />
              Send
            </button>
          )}
        </div>
      </div>
    </form>
  );
}
