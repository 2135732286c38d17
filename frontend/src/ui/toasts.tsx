import { useEffect, useState } from "preact/hooks";
import { Icon } from "./Icon";

const SHOWN_FOR = 5000;
let show: (message: string) => void = () => {};

/** Confirm briefly that something was done. */
export function toast(message: string): void {
  show(message);
}

export function Toasts() {
  const [shown, setShown] = useState<{ message: string } | null>(null);
  useEffect(() => {
    show = (message) => setShown({ message });
    const timer = shown ? setTimeout(() => setShown(null), SHOWN_FOR) : undefined;
    return () => clearTimeout(timer);
  }, [shown]);
  return (
    <div role="status">
      {shown && (
        <p class="toast">
          <Icon name="check" />
          {shown.message}
        </p>
      )}
    </div>
  );
}
