import type { ComponentChildren } from "preact";
import { useEffect, useRef } from "preact/hooks";
import { useTitle } from "../lib/router";
import { Icon } from "./Icon";

interface HeaderProps {
  title: string;
  badge?: ComponentChildren;
  subtitle?: ComponentChildren;
  back?: [label: string, address: string];
  children?: ComponentChildren;
}

export function PageHeader({ title, badge, subtitle, back, children }: HeaderProps) {
  useTitle(title);
  return (
    <header class="page-header">
      {back && <BackLink label={back[0]} address={back[1]} />}
      <div class="page-title">
        <h1>
          {title} {badge}
        </h1>
        {subtitle && <p class="soft">{subtitle}</p>}
      </div>
      {children && <div class="actions">{children}</div>}
    </header>
  );
}

export function BackLink({ label, address }: { label: string; address: string }) {
  return (
    <a class="back" href={address}>
      <Icon name="back" />
      {label}
    </a>
  );
}

interface CardProps {
  title: string;
  aside?: ComponentChildren;
  children: ComponentChildren;
}

export function Card({ title, aside, children }: CardProps) {
  return (
    <section class="card" aria-label={title}>
      <header>
        <h2>{title}</h2>
        {aside}
      </header>
      {children}
    </section>
  );
}

/** A table that scrolls sideways if it must. A column whose name is in `numbers` is right-aligned. */
export function Table(props: {
  columns: string[];
  numbers?: string[];
  children: ComponentChildren;
}) {
  return (
    <div class="table">
      <table>
        <thead>
          <tr>
            {props.columns.map((name) => (
              <th key={name} scope="col" class={props.numbers?.includes(name) ? "number" : ""}>
                {name}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>{props.children}</tbody>
      </table>
    </div>
  );
}

interface TabsProps {
  label: string;
  tabs: { label: string; address: string; isCurrent: boolean }[];
}

export function Tabs({ label, tabs }: TabsProps) {
  return (
    <nav class="tabs" aria-label={label}>
      {tabs.map((tab) => (
        <a key={tab.label} href={tab.address} aria-current={tab.isCurrent}>
          {tab.label}
        </a>
      ))}
    </nav>
  );
}

interface DialogProps {
  title: string;
  /** Without this, the dialog cannot be closed, and hides the page behind it. */
  onClose?: () => void;
  children: ComponentChildren;
}

export function Dialog({ title, onClose, children }: DialogProps) {
  const dialog = useRef<HTMLDialogElement>(null);
  useEffect(() => {
    const opener = document.activeElement;
    dialog.current?.showModal();
    return () => {
      if (opener instanceof HTMLElement) setTimeout(() => opener.focus());
    };
  }, []);
  return (
    <dialog
      ref={dialog}
      class={onClose ? "" : "required"}
      aria-label={title}
      onClose={onClose ?? (() => dialog.current?.showModal())}
    >
      <h2>{title}</h2>
      {children}
    </dialog>
  );
}
