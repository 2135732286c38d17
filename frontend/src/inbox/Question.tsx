import type { ComponentChildren } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { post } from "../api/client";
import type { Action, Decision, Item, PendingItem } from "../api/types";
import { formatMoment, now, shorten } from "../lib/format";
import { DEFAULT_INTERVAL, refreshAll, useGet, useSubmit } from "../lib/live";
import { Badge } from "../ui/Badge";
import { Callout, Loaded } from "../ui/states";
import { Facts, RunLink, Time, Value } from "../ui/values";
import { ApprovalForm, Details, DoubtForm, EscalationForm, ExternalForm } from "./answers";
import { KINDS, ownerOf, titleOf, verdictOf } from "./wording";

const FORMS = {
  approval: ApprovalForm,
  escalation: EscalationForm,
  external: ExternalForm,
  in_doubt: DoubtForm,
};

interface Props {
  /** The page around it already says which run and which user this is about. */
  isInPlace?: boolean;
  /** Is shown once the item has been answered. */
  afterwards?: ComponentChildren;
}

export function QuestionById({ id, ...props }: Props & { id: string }) {
  const live = useGet<Item>("console/api/item", { id }, (item) =>
    item.decision ? Infinity : DEFAULT_INTERVAL,
  );
  if (live.error?.status === 404) {
    return <Callout tone="plain">This question is no longer open. Its run may have ended.</Callout>;
  }
  return <Loaded live={live}>{(item) => <Question item={item} {...props} />}</Loaded>;
}

/** What is asked, why and for whom, with the form to answer it or the answer that was given. */
export function Question({ item, isInPlace, afterwards }: Props & { item: Item }) {
  const [ownDecision, setOwnDecision] = useState<Decision | null>(null);
  const { isBusy, error, submit } = useSubmit();
  const outcome = useRef<HTMLDivElement>(null);
  const decision = item.decision ?? ownDecision;
  const hasExpired = item.expires_at !== null && item.expires_at < now();
  const Form = FORMS[item.kind];
  useEffect(() => {
    if (ownDecision) outcome.current?.focus();
  }, [ownDecision]);

  const answer = (action: Action, body = {}) =>
    submit(async () => {
      const path = `v1/pending/${encodeURIComponent(item.id)}/${action}`;
      setOwnDecision((await post<PendingItem>(path, body).finally(refreshAll)).decision);
    });

  return (
    <article class={decision ? "question" : "question open"} aria-label={titleOf(item)}>
      <header>
        <KindBadge item={item} />
        <h2 class="text">{titleOf(item)}</h2>
        {item.tool_description && <p class="soft">{shorten(item.tool_description, 300)}</p>}
      </header>
      <Facts
        facts={[
          ["Asked by", item.agent],
          ["For", !isInPlace && ownerOf(item)],
          ["Asked", <Time key="asked" at={item.created_at} />],
          ["Expires", !decision && item.expires_at && <Time at={item.expires_at} />],
          ["Run", !isInPlace && <RunLink id={item.run_id} />],
        ]}
      />
      <dl class="why">
        {!isInPlace && item.prompt && (
          <Reason label="The request" text={shorten(item.prompt, 1000)} />
        )}
        {item.kind !== "escalation" && <Reason label="Why you are asked" text={item.reason} />}
      </dl>
      {decision ? (
        <div ref={outcome} class="stack" tabIndex={-1}>
          <Details item={item} />
          <Answer item={item} decision={decision} />
          {error && !ownDecision && (
            <p class="field-error">Your own answer was not confirmed. {error}</p>
          )}
          {afterwards}
        </div>
      ) : item.may_answer && !hasExpired ? (
        <Form item={item} isBusy={isBusy} error={error} answer={answer} />
      ) : (
        <>
          <Details item={item} />
          <Callout tone="plain">
            {hasExpired
              ? "Nobody answered in time, which counts as a rejection."
              : "You may not answer this. Somebody else has to."}
          </Callout>
        </>
      )}
    </article>
  );
}

export function KindBadge({ item }: { item: PendingItem }) {
  return (
    <Badge status={item.kind === "in_doubt" ? "unknown" : "active"} label={KINDS[item.kind]} />
  );
}

function Reason({ label, text }: { label: string; text: string }) {
  return (
    <div>
      <dt>{label}</dt>
      <dd class="text">{text}</dd>
    </div>
  );
}

export function Answer({ item, decision }: { item: PendingItem; decision: Decision }) {
  const isEdited =
    decision.arguments && JSON.stringify(decision.arguments) !== JSON.stringify(item.arguments);
  return (
    <Callout tone={decision.action === "reject" ? "bad" : "good"}>
      <p>
        <strong>
          {verdictOf(item, decision.action)}
          {isEdited && " with changes"}
          {decision.by && ` by ${decision.by}`}
        </strong>{" "}
        on {formatMoment(decision.at)}
      </p>
      {decision.reason && <p class="text">{decision.reason}</p>}
      {isEdited && <Value value={decision.arguments} />}
      {decision.output !== null && <Value value={decision.output} />}
    </Callout>
  );
}
