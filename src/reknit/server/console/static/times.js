// Times in the reader's own zone.

const CLOCK = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const FORMS = {
  clock: new Intl.DateTimeFormat(undefined, CLOCK),
  moment: new Intl.DateTimeFormat(undefined, { day: "numeric", month: "short", ...CLOCK }),
};

export function localise(root) {
  for (const time of root.querySelectorAll("time[data-form]")) {
    time.textContent = FORMS[time.dataset.form].format(new Date(time.dateTime));
    time.title = time.dateTime;
  }
}
