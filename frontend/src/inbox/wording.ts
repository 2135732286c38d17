// Says what a pending item asks, and what each answer does, for somebody who is no programmer.
import type { Action, PendingItem } from "../api/types";
import { humanize } from "../lib/format";

export const KINDS: Record<PendingItem["kind"], string> = {
  approval: "Approval",
  escalation: "Question",
  in_doubt: "In doubt",
  external: "Needs a result",
};

export interface Choice {
  action: Action;
  label: string;
  effect: string;
}

export interface Doubt {
  title: string;
  explanation: string;
  /** The action's result is of use, if the person says that it happened. */
  wantsResult: boolean;
  choices: Choice[];
}

function subjectOf(item: PendingItem): string {
  return item.tool ? `“${humanize(item.tool)}”` : "the task";
}

export function titleOf(item: PendingItem): string {
  if (item.kind === "approval") return `Allow ${subjectOf(item)}?`;
  if (item.kind === "external") return `What is the result of ${subjectOf(item)}?`;
  return item.kind === "in_doubt" ? doubtOf(item).title : item.reason;
}

export function ownerOf({ user_id, tenant_id }: Pick<PendingItem, "user_id" | "tenant_id">) {
  return user_id && tenant_id ? `${user_id} (${tenant_id})` : (user_id ?? tenant_id);
}

/** The three answers mean something else when a run is undoing. */
export function doubtOf(item: PendingItem): Doubt {
  const subject = subjectOf(item);
  if (item.undoing === "undo") {
    return {
      title: `Was ${subject} reversed?`,
      explanation:
        "The run did not finish, so the system tried to reverse this action. It could not " +
        "confirm that this worked. Look in the system where the action takes effect, and choose.",
      wantsResult: false,
      choices: [
        { action: "resolve", label: "It has been reversed", effect: "Nothing more is done." },
        { action: "approve", label: "Try again", effect: "The system tries to reverse it again." },
        { action: "reject", label: "Leave it as it is", effect: "The action is not reversed." },
      ],
    };
  }
  if (item.undoing === "call") {
    return {
      title: `Did ${subject} happen?`,
      explanation:
        "This action was interrupted, and the run is now reversing what it did. Look in the " +
        "system where the action takes effect, and choose.",
      wantsResult: true,
      choices: [
        {
          action: "resolve",
          label: "It happened, and I have its result",
          effect: "It is reversed.",
        },
        {
          action: "approve",
          label: "It happened, but I have no result",
          effect: "The system tries to reverse it anyway.",
        },
        { action: "reject", label: "It did not happen", effect: "There is nothing to reverse." },
      ],
    };
  }
  return {
    title: `Did ${subject} happen?`,
    explanation:
      "This action began, but it was interrupted before the system learned how it ended. Doing " +
      "it again could do it twice. Look in the system where it takes effect, such as the " +
      "payment provider or the mailbox, and choose.",
    wantsResult: true,
    choices: [
      { action: "resolve", label: "It happened", effect: "The run goes on without repeating it." },
      { action: "approve", label: "It did not happen", effect: "The system does it again now." },
      {
        action: "reject",
        label: "I cannot tell",
        effect: "It is not repeated. The agent is told that the outcome is unknown, and may fail.",
      },
    ],
  };
}

/** What was answered, in a word or two. */
export function verdictOf(item: PendingItem, action: Action): string {
  if (item.kind === "in_doubt") {
    return `“${doubtOf(item).choices.find((choice) => choice.action === action)?.label}” chosen`;
  }
  if (item.kind === "escalation") return action === "reject" ? "Answered no" : "Answered yes";
  return { approve: "Approved", reject: "Rejected", resolve: "Answered" }[action];
}
