// A tap counts only on a button that the person can have aimed at. So a button rests for a moment after it appears or
// moves, and all rest after a tap, which may be the first half of a double tap.

const REST_MS = 600;

function rest(button) {
  button.ariaDisabled = "true"; // unlike `disabled`, this leaves the focus where it is
  clearTimeout(button.restTimer);
  button.restTimer = setTimeout(() => (button.ariaDisabled = null), REST_MS);
}

/** Guards the buttons in `pane`. Make each change of the layout inside the function that this returns. */
export function guardTaps(pane) {
  const buttons = () => [...pane.querySelectorAll("button")];
  const places = () => new Map(buttons().map((button) => [button, Math.round(button.getBoundingClientRect().top)]));

  function onClick(event) {
    const button = event.target.closest("button");
    if (button?.ariaDisabled) event.stopPropagation();
    else if (button) buttons().forEach(rest);
  }
  pane.addEventListener("click", onClick, { capture: true });

  return (change) => {
    const before = places();
    change();
    for (const [button, top] of places()) if (before.get(button) !== top) rest(button);
  };
}
